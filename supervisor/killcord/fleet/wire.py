"""A connection that redis-py made, run from our own loop so that a slow store can never delay a kill."""

import socket
import ssl
from collections.abc import Callable, Sequence
from typing import Any

import hiredis

from killcord.loop import Loop

Command = tuple[Any, ...]

_LATER = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_CHUNK_BYTES = 1 << 16


class Wire:
    """Carries one batch of commands at a time."""

    def __init__(self, loop: Loop, sock: socket.socket, on_lost: Callable[[str], None]) -> None:
        self.loop, self.sock, self.on_lost = loop, sock, on_lost
        self.fd = sock.fileno()
        self._reader = hiredis.Reader()
        self._unsent = memoryview(b"")
        self._expected = 0
        self._replies: list[Any] = []
        self._then: Callable[[list[Any]], None] | None = None
        sock.setblocking(False)
        loop.add_reader(self.fd, self._on_readable)

    @property
    def is_busy(self) -> bool:
        return self._then is not None

    def send(self, commands: Sequence[Command], then: Callable[[list[Any]], None]) -> None:
        self._expected, self._replies, self._then = len(commands), [], then
        self._unsent = memoryview(b"".join(map(hiredis.pack_command, commands)))
        self._write()

    def close(self) -> None:
        self.loop.remove_reader(self.fd)
        self.loop.remove_writer(self.fd)
        self.sock.close()

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[self.sock.send(self._unsent) :]
        except _LATER:
            pass
        except OSError:
            return  # The reader hears of it next.
        if self._unsent:
            self.loop.add_writer(self.fd, self._on_writable)

    def _on_writable(self) -> None:
        self.loop.remove_writer(self.fd)
        self._write()

    def _on_readable(self) -> None:
        try:
            if not (data := self.sock.recv(_CHUNK_BYTES)):  # More than a TLS record, so none is left half read.
                raise ConnectionError("it closed the connection")
            self._reader.feed(data)
            while (reply := self._reader.gets()) is not False:
                if isinstance(reply, hiredis.ReplyError):
                    raise reply
                self._replies.append(reply)
        except _LATER:
            return
        except (OSError, hiredis.HiredisError) as error:
            self.on_lost(str(error))
            return
        if self._then and len(self._replies) == self._expected:
            then, self._then = self._then, None
            then(self._replies)
