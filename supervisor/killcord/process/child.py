"""The supervisor's hold on one start of an agent: its guardian and its tree."""

from __future__ import annotations

import contextlib
import fcntl
import marshal
import os
import signal
import socket
import sys
import time
from typing import TYPE_CHECKING, Protocol

from killcord.loop import Loop
from killcord.process import guardian
from killcord.process.tree import KILL_WAIT_S, open_tree, remove_cgroup, send

if TYPE_CHECKING:
    from killcord.process.spawn import Spec

_BOOT = (
    "import sys; sys.path += sys.argv[3:]; from killcord.process.guardian import main; main(*map(int, sys.argv[1:3]))"
)
_MISSED_TICKS_ALLOWED = 45  # There is no hurry: we still guard, and a frozen or dead guardian is noticed at once.
_ABOVE_FILE_WATCHERS = 60


class Listener(Protocol):
    def on_started(self, failure: str) -> None: ...
    def on_stopped(self, number: int) -> None: ...
    def on_guardian_lost(self, fault: str) -> None: ...
    def on_gone(self, status: int, survivors: list[str]) -> None: ...


def _renumbered_high(sock: socket.socket) -> socket.socket:
    """So that the guardian hears of our death sooner: Linux closes from the highest down, and inotify is slow to."""
    try:
        high = fcntl.fcntl(sock, fcntl.F_DUPFD_CLOEXEC, _ABOVE_FILE_WATCHERS)
    except OSError:  # The limit on descriptors is lower than that.
        return sock
    sock.close()
    return socket.socket(fileno=high)


class Child:
    def __init__(self, loop: Loop, spec: Spec, streams: dict[int, int], listener: Listener) -> None:
        """`streams` maps the agent's descriptors to ours. Those it leaves out are inherited."""
        self.loop, self.spec, self.listener = loop, spec, listener
        self.pid = 0
        self.gone = self.lost = False
        self._news = b""
        self._survivors: list[str] = []
        self._missed = 0
        (self._channel, channel), (self._pulse, pulse) = socket.socketpair(), socket.socketpair()
        self._channel = _renumbered_high(self._channel)
        with channel, pulse:
            channel.set_inheritable(True)
            pulse.set_inheritable(True)
            package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
            paths = [package] if spec["exact"] else [package, *sys.path[1:]]
            argv = [sys.executable, "-IS", "-c", _BOOT, str(channel.fileno()), str(pulse.fileno()), *paths]
            actions = [(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in streams.items()]
            if spec["own_session"]:
                self.guardian = os.posix_spawn(sys.executable, argv, os.environ, file_actions=actions, setsid=True)
            else:
                self.guardian = os.posix_spawn(sys.executable, argv, os.environ, file_actions=actions, setpgroup=0)
        loop.watch_child(self.guardian, self._on_guardian_change)
        self.tree = open_tree(self.guardian, spec["token"], spec["cgroup"], exact=spec["exact"])
        loop.add_reader(self._channel.fileno(), self._read_news)

    def release(self) -> None:
        """Lets the guardian start the agent."""
        with contextlib.suppress(ConnectionError):  # Its death is on its way as news.
            self._pulse.sendall(marshal.dumps(dict(self.spec)))
        self._channel.setblocking(False)
        self._pulse.setblocking(False)

    def order(self, order: int) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(bytes([order]))

    def kill(self) -> None:
        """One pass at once, with no SIGTERM: a handler is one more chance to act. The guardian sees it through."""
        if self.gone:
            return
        if self.pid and not self.lost:
            send(-self.pid, signal.SIGKILL)
        self.order(guardian.KILL)
        with contextlib.suppress(OSError):  # Out of descriptors, say. The guardian has its own.
            self.tree.signal(signal.SIGKILL)

    def tick(self) -> None:
        if self.gone or self.lost:
            return
        self.tree.refresh()
        self._missed += 1
        with contextlib.suppress(OSError):
            self._pulse.send(b".")
            if self._pulse.recv(65536):
                self._missed = 0
        if self._missed > _MISSED_TICKS_ALLOWED:
            self._lose("stopped responding")

    def dismiss(self) -> None:
        """Call when any sentinel is written: until then, the guardian would write one if we died."""
        self.order(guardian.DISMISS)
        self._channel.close()
        self._pulse.close()

    def _read_news(self) -> None:
        try:
            data = self._channel.recv(65536)
        except ConnectionError:
            data = b""
        if not data:
            return self._lose("died")
        *lines, self._news = (self._news + data).split(b"\n")
        for line in lines:
            event, _, detail = line.decode().partition(" ")
            if event == "started":
                self.pid = int(detail)
                self.listener.on_started("")
            elif event == "failed":
                self.listener.on_started(detail)
            elif event == "stopped":
                self.listener.on_stopped(int(detail))
            elif event == "survivor":
                self._survivors.append(detail)
            else:
                self.loop.remove_reader(self._channel.fileno())
                self._finish(int(detail))
        return None

    def _on_guardian_change(self, status: int) -> None:
        if os.WIFSTOPPED(status) and self.gone:
            send(self.guardian, signal.SIGCONT)
        self._lose("was frozen" if os.WIFSTOPPED(status) else "died")

    def _lose(self, fault: str) -> None:
        """The guardian's orphans come to us, so the tree is now whatever is below us that we did not start."""
        if self.gone or self.lost:
            return
        self.kill()
        self.lost = True
        self.loop.remove_reader(self._channel.fileno())
        if self.guardian in self.loop.children:
            send(self.guardian, signal.SIGKILL)
        self.tree.root, self.tree.spare = os.getpid(), self.loop.children
        self.listener.on_guardian_lost(fault)
        self._sweep(time.monotonic() + KILL_WAIT_S)

    def _sweep(self, deadline: float) -> None:
        left = self.tree.signal(signal.SIGKILL)
        if (left or self.guardian in self.loop.children) and time.monotonic() < deadline:
            self.loop.call_later(0.001, lambda: self._sweep(deadline))
            return
        self._survivors = [self.tree.describe(pid) for pid in left]
        remove_cgroup(self.spec["cgroup"])
        self._finish(128 + signal.SIGKILL)

    def _finish(self, status: int) -> None:
        self.gone = True
        self.listener.on_gone(status, self._survivors)
