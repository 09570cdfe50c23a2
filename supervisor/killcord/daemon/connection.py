"""One client of the socket: lines in, one reply each, in order. A slow or stuck client delays only itself."""

import fcntl
import socket
import sys
import termios
from collections import deque
from collections.abc import Callable
from typing import Protocol

from killcord import protocol
from killcord.errors import RequestError
from killcord.loop import Loop
from killcord.protocol import MAX_LINE_BYTES, AnyRequest

_LINES_A_TURN = 32
_MAX_QUEUED_BYTES = 1 << 20
_OVERSIZED = b"\0oversized"


class Handler(Protocol):
    handle: Callable[["Connection", AnyRequest], None]

    def on_close(self, connection: "Connection") -> None: ...
    def has_room(self, more_bytes: int) -> bool: ...


class Connection:
    def __init__(self, loop: Loop, sock: socket.socket, handler: Handler, pid: int) -> None:
        self.loop, self.sock, self.handler, self.pid = loop, sock, handler, pid
        self.fd = sock.fileno()
        self.lane: str | None = None  # Whose tree the client is in.
        self.is_outsider = False  # Known to be in no agent's tree.
        self.is_open = True
        self.told_at = 0.0  # When it was last answered.
        self.since = 0.0  # Its requests were sent knowing every reply up to this time.
        self.was_refused = False
        self.partial = bytearray()
        self._lines: deque[bytes] = deque()
        self._queued = 0
        self._unsent = b""
        self._busy = self._serving = self._skipping = self._ended = False
        self._reading = True
        sock.setblocking(False)
        loop.add_reader(self.fd, self._on_readable)

    def reply(self, message: object) -> None:
        """Answers the request in hand, now or later, and goes on to the next."""
        self._busy = False
        self._send(protocol.encode(message) + b"\n")
        if not self._serving:
            self.loop.call_later(0, self._serve)

    def has_hung_up(self) -> bool:
        """A client that only closed its sending half, as `nc` does, still wants its replies."""
        try:
            self.sock.send(b"")
        except BlockingIOError:
            return False
        except OSError:
            return True
        return False

    def catch_up(self) -> None:
        """Takes all that the client has sent. Even a dead one's may hold a lockout, or a bill."""
        for _ in range(1024):
            if not self.is_open or self._busy or (self._ended and not self._lines):
                break
            if self._ended:
                self._serve()
            elif not self._on_readable():
                break
        self._let_observations_pass(list(self._lines))

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.loop.remove_reader(self.fd)
            self.loop.remove_writer(self.fd)
            self.sock.close()
            self.handler.on_close(self)

    def _on_readable(self) -> bool:
        try:
            data = self.sock.recv(65536)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._ended = True
            self._set_reading(False)
            data = b"\n"
        if self.told_at > self.since and not (self._busy or self._lines or (self.was_refused and self._has_unread())):
            self.since = self.told_at
        *lines, rest = data.split(b"\n")
        if lines and (self.partial or self._skipping):
            too_long = self._skipping or len(self.partial) + len(lines[0]) > MAX_LINE_BYTES
            lines[:1] = [] if self._skipping else [_OVERSIZED if too_long else bytes(self.partial + lines[0])]
            self.partial, self._skipping = bytearray(), False
        if rest and not self._skipping:
            self.partial += rest
            if len(self.partial) > MAX_LINE_BYTES or (
                len(self.partial) > 65536 and not self.handler.has_room(len(rest))
            ):
                self.partial, self._skipping = bytearray(), True
                lines.append(_OVERSIZED)
        if self._busy or self._lines or len(lines) > 1:
            self._queued += len(data)
            self._let_observations_pass(lines)
        self._lines += lines
        self._serve()
        return True

    def _let_observations_pass(self, lines: list[bytes]) -> None:
        """A lockout acts on arrival, ahead of anything that is held."""
        for line in lines if self._busy or self._unsent else ():
            self._try_observation(line)

    def _try_observation(self, line: bytes) -> None:
        try:
            if b'"observe"' in line and isinstance(request := protocol.decode(line), protocol.Observe):
                self.handler.handle(self, request)
        except RequestError:
            return  # It gets its error in its turn.

    def _serve(self) -> None:
        lines = self._lines
        self._serving = True
        for _ in range(_LINES_A_TURN):
            if not lines or self._busy or self._unsent or not self.is_open:
                break
            line = lines.popleft()
            if not line or line.isspace():
                continue
            self._busy = True
            try:
                if line is _OVERSIZED:
                    raise RequestError(
                        f"a request may be {MAX_LINE_BYTES >> 20} MiB at most. Send less of `args` or `result`."
                    )
                self.handler.handle(self, protocol.decode(line))
            except RequestError as error:
                self.reply({"error": str(error)})
            if self._busy:
                self._let_observations_pass(list(lines))
        else:
            self.loop.call_later(0, self._serve)
        self._serving = False
        if not lines:
            self._queued = 0
        if not self.is_open:
            return
        if not self._ended:
            self._set_reading(self._queued < _MAX_QUEUED_BYTES)
        elif self._busy:
            if self.has_hung_up():
                self.close()
        elif not (lines or self._unsent):
            self.close()

    def _set_reading(self, reading: bool) -> None:
        if reading != self._reading:
            self._reading = reading
            if reading:
                self.loop.add_reader(self.fd, self._on_readable)
            else:
                self.loop.remove_reader(self.fd)

    def _send(self, data: bytes) -> None:
        if not self.is_open:
            return
        try:
            self._unsent = data[self.sock.send(data) :]
        except BlockingIOError:
            self._unsent = data
        except OSError:
            self._unsent = b""  # It left without its reply. What it had sent still counts.
        if self._unsent:
            self.loop.add_writer(self.fd, self._on_writable)

    def _on_writable(self) -> None:
        self.loop.remove_writer(self.fd)
        self._send(self._unsent)
        self._serve()

    def _has_unread(self) -> bool:
        """Whether our last reply is still in the socket. Only Linux can tell."""
        return sys.platform == "linux" and any(fcntl.ioctl(self.fd, termios.TIOCOUTQ, bytes(4)))
