"""Pairs the tool calls that a model asked for with the results that the agent sends back.

A call is reported when its result comes back: by then it has surely run, and a hook or the shim has had its say.
Every request repeats the whole history, so a result counts only if it answers a call that is still outstanding.
"""

import contextlib
import itertools
from collections import deque

from killcord.proxy.apis import MALFORMED, Json, ToolCall, ToolResult, flattened, parsed
from killcord.proxy.prompt import Prompt

MAX_OUTSTANDING = 2000
_QUOTED_WITHIN = 64  # How many of the newest calls to look for in a message's text.

Pair = tuple[ToolCall, ToolResult]


class Outstanding:
    def __init__(self) -> None:
        self._calls: deque[ToolCall] = deque(maxlen=MAX_OUTSTANDING)

    def expect(self, calls: list[ToolCall]) -> None:
        self._calls += calls

    def take_answered(self, prompt: Prompt) -> list[Pair]:
        """The calls that this request answers, oldest first. They are no longer outstanding."""
        pairs: list[Pair] = []
        if self._calls:
            with contextlib.suppress(*MALFORMED):
                self._take(prompt, pairs)
        return pairs

    def _take(self, prompt: Prompt, pairs: list[Pair]) -> None:
        later: list[Json] = []
        echoed: list[ToolCall] = []
        asked: Json = {}
        for message in prompt.newest_first():
            if calls := list(prompt.api.calls_in(message)):
                echoed[:0] = calls
            if message.get("role") in ("assistant", "model") and later:
                asked = message
                break
            later.insert(0, message)
            if calls and not self._is_waiting_for(calls[0].id):
                break  # Responses has no message round its calls, so this is where its history begins.
        results = [result for message in later for result in prompt.api.results_in(message)]
        # If the client has kept the ids, a result with any other id is an old one.
        for result in [it for it in results if it.id and self._is_waiting_for(it.id)] or results:
            echo = next((it for it in echoed if it.id == result.id and result.name in ("", it.name)), None)
            if echo:
                echoed.remove(echo)
            if call := self._match(result.id, echo):
                self._calls.remove(call)
                pairs.append((ToolCall(result.id, call.name, call.args), result))
        if not results and asked:
            pairs += self._quoted(str(asked.get("content")), later)

    def _is_waiting_for(self, id: str) -> bool:
        return any(call.id == id for call in reversed(self._calls))

    def _match(self, id: str, echo: ToolCall | None) -> ToolCall | None:
        """Some servers reuse ids or give none, and some clients rewrite ids or arguments. Either sign will do."""
        args = echo and parsed(echo.args)
        best = None
        for call in reversed(self._calls):
            same_id, same_args = call.id == id, echo and call.name == echo.name and call.args == args
            if same_id and (same_args or (id and not echo)):
                return call
            if not best and ((same_id and id) or same_args):
                best = call
        return best

    def _quoted(self, text: str, later: list[Json]) -> list[Pair]:
        """smolagents retells its calls, ids included, as the assistant's text, and their results as the user's."""
        newest = itertools.islice(reversed(self._calls), _QUOTED_WITHIN)
        calls = [call for call in newest if call.id and f"'{call.id}" in text][::-1]
        told = "\n".join(str(flattened(message.get("content"))) for message in later)
        for call in calls:
            self._calls.remove(call)
            told = told.replace(call.id, "")
        return [(call, ToolResult(call.id, told)) for call in calls]
