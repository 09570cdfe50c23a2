"""The listening socket, and who may use it: the agents' trees and the owner."""

import contextlib
import os
import resource
import socket
import sys
import time
from collections.abc import Callable

from killcord.daemon.connection import Connection
from killcord.loop import Loop
from killcord.process.leftovers import birth
from killcord.process.peer import peer
from killcord.process.tree import guardians_above
from killcord.protocol import AnyRequest, encode
from killcord.store import disk
from killcord.store.clock import uptime

MAX_CONNECTIONS = 10_000
MAX_PARTIAL_BYTES = 256 << 20  # Of unfinished lines, over all connections.
SOCKET_NAME = "killcord.sock"
MAX_PATH_BYTES = 103  # macOS's limit; Linux's is 107.
_SPARE_DESCRIPTORS = 96  # For the kill, the journal, the sentinel and a person's commands.
_RETRY_S, _DEAF_AFTER_S = 0.1, 3.0

Whereabouts = Callable[[int], tuple[str | None, bool]]  # A pid's lane, and whether it is surely in none.


def raise_descriptor_limit() -> int:
    """Returns the limit as it was, which is what the agent gets."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + _SPARE_DESCRIPTORS
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
    return soft


class Server:
    def __init__(
        self,
        loop: Loop,
        path: str,
        *,
        shared: bool,
        whereabouts: Whereabouts,
        now: Callable[[], float],
        handle: Callable[[Connection, AnyRequest], None],
        on_close: Callable[[Connection], None],
    ) -> None:
        """`shared` opens the socket's file to other users, for an agent that runs as one."""
        self.loop, self.path, self.shared = loop, path, shared
        self.whereabouts, self.now, self.handle, self._on_close = whereabouts, now, handle, on_close
        self.connections: set[Connection] = set()
        self.last_refused: Connection | None = None
        self._listener: socket.socket | None = None
        self._inode: int | None = None
        self._unchecked_bytes = self._failed_accepts = 0
        self._own_guardians = guardians_above(os.getpid())
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._room = MAX_CONNECTIONS
        if descriptors >= 0:  # Otherwise there is no limit.
            self._room = min(MAX_CONNECTIONS, max(8, descriptors - _SPARE_DESCRIPTORS))
        self.listen()

    def listen(self) -> None:
        self.close()
        disk.remove(self.path)
        listener = self._listener = socket.socket(socket.AF_UNIX)
        listener.bind(self.path)
        os.chmod(self.path, 0o666 if self.shared else 0o600)
        listener.listen(4096)
        listener.setblocking(False)
        self._inode = disk.inode(self.path)
        self.loop.add_reader(listener.fileno(), self.accept)

    def is_intact(self) -> bool:
        return disk.inode(self.path) == self._inode

    def is_deaf(self) -> bool:
        """Whether clients have waited so long to be let in that a lockout may lie unheard."""
        return self._failed_accepts * _RETRY_S > _DEAF_AFTER_S

    def close(self) -> None:
        if self._listener:
            self.loop.remove_reader(self._listener.fileno())
            self._listener.close()
            self._listener = None

    def accept(self) -> None:
        for _ in range(64):
            if not (listener := self._listener):
                return
            try:
                sock, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                self._failed_accepts = 0
                return
            except OSError:  # The whole system is out of descriptors. Clients wait in the backlog.
                self._failed_accepts += 1
                self.loop.remove_reader(listener.fileno())
                self.loop.call_later(_RETRY_S, self._accept_again)
                return
            self._failed_accepts = 0
            self._admit(sock)

    def catch_up(self, lane: str | None) -> None:
        """Takes all that a lane has sent or, with None, all that outsiders have."""
        self.accept()
        for connection in list(self.connections):
            if connection.is_outsider == (lane is None) and connection.lane in (lane, None):
                connection.catch_up()

    def _accept_again(self) -> None:
        if self._listener:
            self.loop.add_reader(self._listener.fileno(), self.accept)

    def _admit(self, sock: socket.socket) -> None:
        pid, uid = peer(sock)
        lane, is_outsider = self.whereabouts(pid)
        if is_outsider and not guardians_above(pid) <= self._own_guardians:  # Another agent is no person either.
            is_outsider = False
        if lane is None and uid not in (os.geteuid(), 0):
            problem = "only the agent's tree and killcord's owner may use this socket."
        elif len(self.connections) >= self._room + 16 * is_outsider:
            problem = f"{self._room:,} connections are open already. Close some, or reuse one."
        else:
            connection = Connection(self.loop, sock, self, pid)
            connection.lane, connection.is_outsider = lane, is_outsider
            connection.since = connection.told_at = self._informed_at(pid)
            self.connections.add(connection)
            return
        with sock, contextlib.suppress(OSError):
            sock.send(encode({"error": problem}) + b"\n", socket.MSG_DONTWAIT)

    def _informed_at(self, pid: int) -> float:
        """A new connection knows of a refusal only if the refused one is over, and this process came after it."""
        refused = self.last_refused
        if not refused or (refused.is_open and not refused.has_hung_up()):
            return 0.0
        if pid == refused.pid:
            return self.now()
        born = birth(pid)
        if born is None:
            return 0.0
        tick = 0.01  # Linux rounds start times down to this.
        return self.now() - ((uptime() if sys.platform == "linux" else time.time()) - born) + tick

    def has_room(self, more_bytes: int) -> bool:
        self._unchecked_bytes += more_bytes
        if self._unchecked_bytes < MAX_PARTIAL_BYTES // 16:
            return True
        if sum(len(connection.partial) for connection in self.connections) >= MAX_PARTIAL_BYTES:
            return False
        self._unchecked_bytes = 0
        return True

    def on_close(self, connection: Connection) -> None:
        self.connections.discard(connection)
        self._on_close(connection)
