"""Reads a reply as its bytes go by."""

import contextlib

import msgspec

from killcord.proxy.apis import MALFORMED, Api

MAX_KEPT_BYTES = 128 << 20  # Of a whole reply or one event. Past this it still flows, and its cost is estimated.


class Tap:
    def __init__(self, reply: Api, *, is_stream: bool, hide_usage: bool = False) -> None:
        """`hide_usage` removes the usage chunk that the proxy asked for: it has no choices, which breaks clients."""
        self.reply, self.is_stream, self.hide_usage = reply, is_stream, hide_usage and is_stream
        self._kept = bytearray()

    def feed(self, chunk: bytes, *, is_last: bool) -> bytes:
        """Returns what to pass on."""
        self._kept += chunk
        ready = b""
        if is_last or len(self._kept) > MAX_KEPT_BYTES:
            ready, self._kept = bytes(self._kept), bytearray()
        elif self.is_stream and b"\n" in chunk:
            end = self._kept.rindex(b"\n") + 1
            ready = bytes(self._kept[:end])
            del self._kept[:end]
        if not self.is_stream:
            if ready:
                self._read_whole(ready)
            return chunk
        shown = [line for line in ready.splitlines(keepends=True) if self._read_line(line)]
        return b"".join(shown) if self.hide_usage else chunk

    def _read_whole(self, data: bytes) -> None:
        with contextlib.suppress(*MALFORMED):
            body = msgspec.json.decode(data)
            if isinstance(body, dict):
                self.reply.whole(body)
            else:  # Without `alt=sse`, Gemini streams a JSON array.
                for event in body:
                    self.reply.event(event)

    def _read_line(self, line: bytes) -> bool:
        """Returns whether the client should see it."""
        if not line.startswith(b"data:"):
            return True
        if line[5:12].strip() == b"[DONE]":
            self.reply.is_over = True
            return True
        try:
            event = msgspec.json.decode(line[5:])
            self.reply.event(event)
        except MALFORMED:
            return True
        return not (event.get("usage") and event.get("choices") == [])
