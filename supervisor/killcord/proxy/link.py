"""The proxy's connections to the supervisor."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from killcord import protocol

_MAX_IDLE = 64
_decode = msgspec.json.Decoder(dict[str, Any]).decode


class NoSupervisor(Exception):
    pass


class Line:
    """One connection. Closing it cancels a request that is held."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.is_idle = True

    async def ask(self, request: protocol.Request) -> dict[str, Any]:
        """There is no timeout: a request that trips gets no reply, and the agent's death ends the wait."""
        self.is_idle = False
        if not self.writer.is_closing():
            self.writer.write(protocol.encode(request) + b"\n")
        return await self.answer()

    async def answer(self) -> dict[str, Any]:
        with contextlib.suppress(OSError):
            if answer := await self.reader.readline():
                self.is_idle = True
                return _decode(answer)
        raise NoSupervisor


class Link:
    def __init__(self, path: str) -> None:
        self.path = path
        self._idle: list[Line] = []

    @contextlib.asynccontextmanager
    async def line(self) -> AsyncIterator[Line]:
        """Each model call has a line to itself. The newest is reused, so the supervisor sees refusals ignored."""
        try:
            line = self._idle.pop() if self._idle else Line(*await asyncio.open_unix_connection(self.path))
        except OSError:
            raise NoSupervisor from None
        try:
            yield line
        finally:
            if line.is_idle and len(self._idle) < _MAX_IDLE:
                self._idle.append(line)
            else:
                line.writer.close()
