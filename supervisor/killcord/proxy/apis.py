"""The model APIs: where each keeps its usage, its tool calls and their results.

A reader is given a whole reply or the events of a stream. It indexes them without checking their shape; its caller
catches MALFORMED.
"""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

Json = dict[str, Any]
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)

# What Codex and Gemini CLI add to a command's output, different every time.
_VOLATILE = re.compile(
    r"(?m)^(Chunk ID:|Wall time|Process Group PGID:|Background PIDs:)[\w.,: ]*"
    r'|"chunk_id":"\w+","wall_time_seconds":[\d.e-]+'
)
_SCRIPTED_TOOL = re.compile(r"\btools\.(\w+)\(")


class ToolCall(Struct, eq=False):
    id: str
    name: str
    args: Any
    fragments: list[str] = []  # Of its arguments, while they stream in.

    def add(self, fragment: object) -> None:
        if fragment:
            self.fragments.append(fragment if isinstance(fragment, str) else msgspec.json.encode(fragment).decode())


class ToolResult(Struct):
    id: str
    value: Any
    error: bool = False
    name: str = ""  # Gemini pairs a result with its call by name.


def parsed(arguments: Any) -> Any:
    """Arguments come as JSON text, which a model may get wrong."""
    try:
        return msgspec.json.decode(arguments or "{}")
    except MALFORMED:
        return arguments


def _blocks(content: Any) -> list[Json]:
    return content if isinstance(content, list) else []


def flattened(content: Any) -> Any:
    """Text blocks as one string, without the cache marks and timings that would make equal results differ."""
    blocks = _blocks(content)
    if blocks and all(isinstance(block, dict) and isinstance(block.get("text"), str) for block in blocks):
        content = "\n".join(block["text"] for block in blocks)
    return _VOLATILE.sub("", content) if isinstance(content, str) else content


class Api:
    """An instance gathers what one reply says."""

    extractor: ClassVar[tuple[str, str]]  # genai-prices' provider and flavour.
    history: ClassVar[str] = "messages"
    usage_key: ClassVar[str] = "usage"
    model_key: ClassVar[str] = "model"

    def __init__(self) -> None:
        self.model = self.tier = ""
        self.usage: Json = {}
        self.error: Any = None
        self.output_chars = 0
        self.searches: dict[str, int] = {}  # Those billed by the piece that the usage leaves out.
        self.is_final = False  # The usage covers the whole reply.
        self.is_over = False  # The client may stop reading here.
        self._calls: dict[object, ToolCall] = {}

    @property
    def calls(self) -> list[ToolCall]:
        return [ToolCall(it.id, it.name, parsed("".join(it.fragments) or it.args)) for it in self._calls.values()]

    @property
    def side_calls(self) -> list[Json]:
        """Work that Anthropic bills but leaves out of the totals. An advisor's names its own model."""
        iterations = (it for it in _blocks(self.usage.get("iterations")) if isinstance(it, dict))
        return [it for it in iterations if it.get("type") in ("compaction", "advisor_message")]

    def note(self, body: Json) -> None:
        """Usage is cumulative, and a later report may leave out or null what an earlier one gave."""
        self.model = body.get(self.model_key) or self.model
        self.tier = body.get("service_tier") or self.tier
        self.error = body.get("error") or self.error
        if usage := body.get(self.usage_key):
            self.usage |= {key: value for key, value in usage.items() if value or key not in self.usage}

    def keep(self, message: Json) -> None:
        for call in self.calls_in(message):
            self._calls[len(self._calls)] = call

    def whole(self, body: Json) -> None:
        self.note(body)
        self.is_final = True
        for message in self.messages_in(body):
            self.keep(message)

    def event(self, event: Json) -> None:
        raise NotImplementedError

    @staticmethod
    def messages_in(body: Json) -> list[Json]:
        raise NotImplementedError

    @staticmethod
    def calls_in(message: Json) -> Iterator[ToolCall]:
        raise NotImplementedError

    @staticmethod
    def results_in(message: Json) -> Iterator[ToolResult]:
        raise NotImplementedError


class Anthropic(Api):
    extractor = "anthropic", "default"

    def event(self, event: Json) -> None:
        match event["type"]:
            case "content_block_delta":
                delta = event["delta"]
                self.output_chars += len(delta.get("text") or delta.get("thinking") or delta.get("partial_json") or "")
                if call := self._calls.get(event["index"]):
                    call.add(delta["partial_json"])
            case "content_block_start":
                for started in self.calls_in({"content": [event["content_block"]]}):
                    self._calls[event["index"]] = started
            case "message_start":
                self.note(event["message"])
            case "message_delta" | "error":
                self.note(event)
                self.is_final = self.is_final or bool(event.get("usage"))
                self.is_over = bool(self.error)
            case "message_stop":
                self.is_over = True

    @staticmethod
    def messages_in(body: Json) -> list[Json]:
        return [body]

    @staticmethod
    def calls_in(message: Json) -> Iterator[ToolCall]:
        for block in _blocks(message.get("content")):
            if block.get("type") == "tool_use":
                yield ToolCall(block["id"], block["name"], block.get("input"))

    @staticmethod
    def results_in(message: Json) -> Iterator[ToolResult]:
        for block in _blocks(message.get("content")):
            if block.get("type") == "tool_result":
                yield ToolResult(block["tool_use_id"], flattened(block.get("content")), bool(block.get("is_error")))


class Chat(Api):
    extractor = "openai", "chat"

    def event(self, event: Json) -> None:
        self.note(event)
        choices = event.get("choices") or []
        # Some servers put a running total on every chunk, so only one that ends the reply is final.
        self.is_final |= bool(event.get("usage")) and not any(map(self._has_more, choices))
        for choice in choices:
            delta = choice.get("delta") or {}
            self.output_chars += sum(len(text) for text in delta.values() if isinstance(text, str))
            for piece in delta.get("tool_calls") or ():
                self._add(choice.get("index"), piece)

    @staticmethod
    def _has_more(choice: Json) -> bool:
        return not choice.get("finish_reason") and bool((choice.get("delta") or {}).get("content"))

    def _add(self, choice: object, piece: Json) -> None:
        slot, function = (choice, piece.get("index")), piece.get("function") or {}
        call = self._calls.get(slot)
        if not call or piece.get("id") not in (None, "", call.id):  # Some servers give every call the index 0.
            if call:
                self._calls[slot, call.id] = self._calls.pop(slot)
            call = self._calls[slot] = ToolCall(piece.get("id") or "", "", "")
        call.name = call.name or function.get("name") or ""
        call.add(function.get("arguments"))
        self.output_chars += len(function.get("arguments") or "")

    @staticmethod
    def messages_in(body: Json) -> list[Json]:
        return [choice.get("message") or {} for choice in body.get("choices") or ()]

    @staticmethod
    def calls_in(message: Json) -> Iterator[ToolCall]:
        for call in message.get("tool_calls") or ():
            tool = call.get("function") or call["custom"]
            yield ToolCall(call.get("id") or "", tool["name"], tool.get("arguments", tool.get("input")))

    @staticmethod
    def results_in(message: Json) -> Iterator[ToolResult]:
        if message.get("role") == "tool":
            yield ToolResult(message.get("tool_call_id") or "", flattened(message.get("content")))


class Responses(Api):
    extractor = "openai", "responses"
    history = "input"
    _SEARCHES: ClassVar = {"web_search_call": "web_searches", "file_search_call": "storage_searches"}

    def keep(self, message: Json) -> None:
        super().keep(message)
        count = self._SEARCHES.get(message.get("type", ""))
        if count and (message.get("action") or {}).get("type", "search") == "search":  # Opening a page is free.
            self.searches[count] = self.searches.get(count, 0) + 1

    def event(self, event: Json) -> None:
        match event["type"]:
            case "response.output_item.done":
                self.keep(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self.is_over = True
                self.whole(event["response"] | ({"output": []} if self._calls or self.searches else {}))
            case "error":
                self.error, self.is_over = event.get("error") or event, True
            case _ if isinstance(delta := event.get("delta"), str):
                self.output_chars += len(delta)

    @staticmethod
    def messages_in(body: Json) -> list[Json]:
        return body.get("output") or []

    @staticmethod
    def calls_in(message: Json) -> Iterator[ToolCall]:
        """Hosted tools have no `call_id`: the provider runs them, not the agent."""
        kind = message.get("type", "")
        if kind.endswith("_call") and message.get("call_id"):
            given = (message[key] for key in ("arguments", "input", "action", "actions", "operation") if key in message)
            call = ToolCall(message["call_id"], message.get("name") or kind.removesuffix("_call"), next(given, None))
            # Codex calls its tools from a script, and hooks report those and not the script. So it goes by their name.
            if (kind, call.name) == ("custom_tool_call", "exec") and (used := _SCRIPTED_TOOL.findall(call.args)):
                call.name = min(used, key=lambda name: name == "write_stdin")  # No hook fires for that one.
            yield call

    @staticmethod
    def results_in(message: Json) -> Iterator[ToolResult]:
        if message.get("type", "").endswith("_call_output"):
            yield ToolResult(message.get("call_id") or message["id"], flattened(message.get("output")))


class Gemini(Api):
    extractor = "google", "default"
    history = "contents"
    usage_key = "usageMetadata"
    model_key = "modelVersion"

    def event(self, event: Json) -> None:
        self.note(event)
        self.is_final |= "blockReason" in event.get("promptFeedback", ()) or any(
            candidate.get("finishReason") for candidate in event.get("candidates") or ()
        )
        for message in self.messages_in(event):
            self.output_chars += sum(len(part.get("text", "")) for part in _blocks(message.get("parts")))
            self.keep(message)

    @staticmethod
    def messages_in(body: Json) -> list[Json]:
        return [candidate.get("content") or {} for candidate in body.get("candidates") or ()]

    @staticmethod
    def calls_in(message: Json) -> Iterator[ToolCall]:
        for part in _blocks(message.get("parts")):
            if call := part.get("functionCall") or part.get("function_call"):
                yield ToolCall(call.get("id") or "", call["name"], call.get("args") or {})

    @staticmethod
    def results_in(message: Json) -> Iterator[ToolResult]:
        for part in _blocks(message.get("parts")):
            if result := part.get("functionResponse") or part.get("function_response"):
                value = result.get("response") or {}
                inner = next(iter(value.values())) if len(value) == 1 else value  # It has to be wrapped in an object.
                yield ToolResult(result.get("id") or "", flattened(inner), bool(value.get("error")), result["name"])


class Interactions(Api):
    """Gemini's newer API. Its usage is renamed to the older one's, which genai-prices can read."""

    extractor, usage_key = Gemini.extractor, Gemini.usage_key
    history = "input"
    _RENAMED: ClassVar = {
        "total_input_tokens": "promptTokenCount",
        "total_cached_tokens": "cachedContentTokenCount",
        "total_output_tokens": "candidatesTokenCount",
        "total_thought_tokens": "thoughtsTokenCount",
        "total_tool_use_tokens": "toolUsePromptTokenCount",
    }

    def note(self, body: Json) -> None:
        usage = {self._RENAMED.get(key, ""): count for key, count in (body.get("usage") or {}).items()}
        super().note(body | {self.usage_key: usage})

    def event(self, event: Json) -> None:
        match event["event_type"]:
            case "step.start":
                for started in self.calls_in(event["step"]):
                    self._calls[event["index"]] = started
            case "step.delta":
                self.output_chars += len(event["delta"].get("text") or "")
                if call := self._calls.get(event["index"]):
                    call.add(event["delta"]["arguments"])
            case "interaction.completed" | "error":
                self.note(event.get("interaction", event))
                self.is_over, self.is_final = True, not self.error

    @staticmethod
    def messages_in(body: Json) -> list[Json]:
        return body.get("steps") or []

    @staticmethod
    def calls_in(message: Json) -> Iterator[ToolCall]:
        if message.get("type") == "function_call":
            yield ToolCall(message["id"], message["name"], message.get("arguments"))

    @staticmethod
    def results_in(message: Json) -> Iterator[ToolResult]:
        if message.get("type") == "function_result":
            yield ToolResult(message["call_id"], flattened(message["result"]), bool(message.get("is_error")))


_ENDPOINTS: list[tuple[re.Pattern[str], type[Api]]] = [
    (re.compile(r"^(?!.*/threads/).*/messages/*$"), Anthropic),
    (re.compile(r"/completions/*$"), Chat),
    (re.compile(r"/responses(/compact)?/*$"), Responses),
    (re.compile(r":(generateContent|streamGenerateContent)$"), Gemini),
    (re.compile(r"/interactions/*$"), Interactions),
]


def api_for(method: str, path: str) -> type[Api] | None:
    return next((api for pattern, api in _ENDPOINTS if method == "POST" and pattern.search(path)), None)
