"""A request for a model call. Only its top level is decoded, since the conversation may be megabytes long."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

from killcord.proxy.apis import MALFORMED, Api, Chat, Json

_OUTPUT_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")
_MAX_COUNT = 10**7
_decode_top = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_list = msgspec.json.Decoder(list[Raw]).decode


class Prompt:
    def __init__(self, api: type[Api], path: str, body: bytes) -> None:
        self.api, self.body = api, body
        try:
            self._fields = _decode_top(body)
        except MALFORMED:  # The provider may still take it, so it is still a turn.
            self._fields = {}
        in_path = re.search(r"/models/([^:]+):", path)
        self.model: str = (self._get("model", str) or (in_path[1] if in_path else ""))[:256]
        self.wants_stream = bool(self._get("stream", bool))
        self.is_background = bool(self._get("background", bool))
        settings = self._get("generationConfig", dict) or self._get("generation_config", dict) or {}
        cap = self._count(settings, *_OUTPUT_CAPS)
        self.max_output = cap and min(cap * (self._count(settings, "n", "candidateCount") or 1), _MAX_COUNT)

    def _get(self, key: str, kind: type) -> Any:
        if key in self._fields:
            with contextlib.suppress(*MALFORMED):
                return msgspec.json.decode(self._fields[key], type=kind)
        return None

    def _count(self, settings: Json, *keys: str) -> int | None:
        found = (self._get(key, int) or settings.get(key) for key in keys)
        return next((count for count in found if isinstance(count, int) and count > 0), None)

    def newest_first(self) -> Iterator[Json]:
        """The conversation's messages, each decoded only if it is reached."""
        for message in reversed(_decode_list(self._fields[self.api.history])):
            yield msgspec.json.decode(message)

    def asking_for_usage(self) -> bytes | None:
        """A Chat stream reports usage only on request. Returns a body that asks, if this one should and does not."""
        if self.api is not Chat or not self.wants_stream:
            return None
        options = self._get("stream_options", dict) or {}
        if options.get("include_usage"):
            return None
        return msgspec.json.encode(self._fields | {"stream_options": options | {"include_usage": True}})
