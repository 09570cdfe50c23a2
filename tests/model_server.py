"""A loopback stand-in for Anthropic Messages, OpenAI Chat and Responses, and Gemini (both APIs), streamed and not.

    with ModelServer(lambda seen: seen.shell("ls") if seen.step < 3 else "done") as server:
        rig.env |= server.env()
        ...
        assert server.tokens == ...

A script is a function of the request, or a list that is played in order and then answers "done". Each answer is
text, a Call, a list of Calls, or a Reply.
"""

import contextlib
import itertools
import json
import socket
import sys
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_SHELL_TOOLS = {"Bash": "command", "bash": "command", "run_shell_command": "command", "exec_command": "cmd"}
_ENDPOINTS = {
    "/messages": "anthropic",
    "/chat/completions": "chat",
    "/responses": "responses",
    "/interactions": "interactions",
    ":generateContent": "gemini",
    ":streamGenerateContent": "gemini",
}


@dataclass
class Call:
    name: str
    args: dict | str  # Text makes it a custom tool call, in Responses.
    id: str = ""  # The server makes one up.


@dataclass
class Usage:
    """The counts do not overlap: `input` leaves out the cache, and `output` leaves out the thinking."""

    input: int = 100
    output: int = 20
    cache_read: int = 0
    cache_write: int = 0
    thinking: int = 0

    @property
    def prompt(self):
        return self.input + self.cache_read + self.cache_write

    @property
    def tokens(self):
        return self.prompt + self.output + self.thinking


@dataclass
class Reply:
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    status: int = 200
    body: object = None  # JSON to send in place of a model's answer, such as an error. It is not billed.
    cut_after: int | None = None  # Hang up after this many events of a stream.
    midway: Callable[[], object] | None = None  # Called after a stream's first event, or before a whole reply.


@dataclass
class Seen:
    """One request. `api` is "anthropic", "chat", "responses", "gemini" or "interactions"; "" for any other endpoint."""

    method: str
    path: str
    headers: dict[str, str]  # Names in lower case.
    raw: bytes
    api: str = ""
    body: dict = field(default_factory=dict)
    number: int = 0  # How many model calls came before it.

    @property
    def model(self):
        return self.body.get("model") or self.path.rpartition("/models/")[2].partition(":")[0]

    @property
    def stream(self):
        return bool(self.body.get("stream")) or ":streamGenerateContent" in self.path

    @property
    def tools(self):
        """The names of the tools on offer."""
        offered, items = [], self.body.get("input")
        in_history = [tool for item in items for tool in item.get("tools", ())] if isinstance(items, list) else []
        for tool in self.body.get("tools") or in_history:
            offered += (
                tool.get("functionDeclarations") or tool.get("function_declarations") or tool.get("tools", [tool])
            )
        return [tool.get("function", tool).get("name") for tool in offered]

    @property
    def results(self):
        """The tool results in the conversation so far, oldest first, each as the client sent it."""
        turns = self.body.get("messages") or self.body.get("contents") or self.body.get("input")
        found = []
        for turn in turns if isinstance(turns, list) else []:
            parts = turn.get("parts") or turn.get("content")
            for part in [turn, *(parts if isinstance(parts, list) else [])]:
                if part.get("role") == "tool" or part.get("type") == "tool_result":
                    found.append(part.get("content"))
                elif part.get("type") in ("function_call_output", "custom_tool_call_output"):
                    found.append(part["output"])
                elif part.get("type") == "function_result":
                    found.append(part["result"])
                elif result := part.get("functionResponse") or part.get("function_response"):
                    found.append(result["response"])
        return found

    @property
    def step(self):
        return len(self.results)

    def shell(self, command):
        """A call to this client's shell tool. A side request that offers none, say for a title, gets text."""
        if "exec" in self.tools:  # Codex's newer models call tools from JavaScript.
            return Call("exec", f"text(await tools.exec_command({json.dumps({'cmd': command})}))")
        name = next((name for name in self.tools if name in _SHELL_TOOLS), None)
        return Call(name, {_SHELL_TOOLS[name]: command}) if name else "done"


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _anthropic(seen, reply):
    used = reply.usage
    usage = {"input_tokens": used.input, "output_tokens": used.output + used.thinking}
    usage |= {"cache_read_input_tokens": used.cache_read, "cache_creation_input_tokens": used.cache_write}
    blocks = [{"type": "text", "text": reply.text}] * bool(reply.text)
    blocks += [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.args} for call in reply.calls]
    stop = {"stop_reason": "tool_use" if reply.calls else "end_turn", "stop_sequence": None}
    whole = {"id": f"msg_{seen.number}", "type": "message", "role": "assistant", "model": seen.model}
    whole |= {"content": blocks, "usage": usage, **stop}
    opening = whole | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": opening}, {"type": "ping"}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": half} for half in _halves(block["text"])]
        else:
            halves = _halves(json.dumps(block["input"]))
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": half} for half in halves]
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    closing = {"type": "message_delta", "delta": stop, "usage": {"output_tokens": usage["output_tokens"]}}
    return whole, [*events, closing, {"type": "message_stop"}]


def _openai_usage(used, prompt, completion):
    return {
        f"{prompt}_tokens": used.prompt,
        f"{prompt}_tokens_details": {"cached_tokens": used.cache_read, "cache_write_tokens": used.cache_write},
        f"{completion}_tokens": used.output + used.thinking,
        f"{completion}_tokens_details": {"reasoning_tokens": used.thinking},
        "total_tokens": used.tokens,
    }


def _chat(seen, reply):
    head = {"id": f"chatcmpl-{seen.number}", "created": 1, "model": seen.model}
    usage, finish = _openai_usage(reply.usage, "prompt", "completion"), "tool_calls" if reply.calls else "stop"
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json.dumps(call.args)}}
        for call in reply.calls
    ]
    message = {"role": "assistant", "content": reply.text or None} | ({"tool_calls": calls} if calls else {})
    choice = {"index": 0, "message": message, "finish_reason": finish}
    whole = head | {"object": "chat.completion", "choices": [choice], "usage": usage}
    deltas = [{"role": "assistant"}, *({"content": half} for half in _halves(reply.text) if half)]
    for index, call in enumerate(calls):
        pieces = [call | {"function": call["function"] | {"arguments": ""}}]
        pieces += [{"function": {"arguments": half}} for half in _halves(call["function"]["arguments"])]
        deltas += [{"tool_calls": [piece | {"index": index}]} for piece in pieces]
    head["object"] = "chat.completion.chunk"
    events = [
        head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None if delta else finish}]}
        for delta in [*deltas, {}]
    ]
    if (seen.body.get("stream_options") or {}).get("include_usage"):
        events = [*(event | {"usage": None} for event in events), head | {"choices": [], "usage": usage}]
    return whole, [*events, "[DONE]"]


def _responses(seen, reply):
    part = {"type": "output_text", "text": reply.text, "annotations": []}
    items = [{"type": "message", "id": f"msg_{seen.number}", "role": "assistant", "content": [part]}] * bool(reply.text)
    for call in reply.calls:
        item = {"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id, "name": call.name}
        is_custom = isinstance(call.args, str)
        given = {"type": "custom_tool_call", "input": call.args} if is_custom else {"arguments": json.dumps(call.args)}
        items.append(item | given)
    items = [item | {"status": "completed"} for item in items]
    whole = {"id": f"resp_{seen.number}", "object": "response", "created_at": 1, "model": seen.model}
    whole |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "status": "completed", "output": items}
    whole["usage"] = _openai_usage(reply.usage, "input", "output")
    events = [{"type": "response.created", "response": whole | {"status": "in_progress", "output": [], "usage": None}}]
    for index, item in enumerate(items):
        at = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            at |= {"content_index": 0}
            empty, inner = {"content": []}, [{"type": "response.content_part.added", "part": part | {"text": ""}}]
            inner += [{"type": "response.output_text.delta", "delta": half} for half in _halves(reply.text)]
        elif "input" in item:
            empty, inner = {"input": ""}, [{"type": "response.custom_tool_call_input.delta", "delta": item["input"]}]
        else:
            kind = "response.function_call_arguments.delta"
            empty, inner = {"arguments": ""}, [{"type": kind, "delta": half} for half in _halves(item["arguments"])]
        events.append({"type": "response.output_item.added", "output_index": index, "item": item | empty})
        events += [event | at for event in inner]
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": "response.completed", "response": whole})
    return whole, [event | {"sequence_number": number} for number, event in enumerate(events)]


def _gemini(seen, reply):
    used = reply.usage
    usage = {"promptTokenCount": used.prompt, "candidatesTokenCount": used.output, "totalTokenCount": used.tokens}
    usage |= {"cachedContentTokenCount": used.cache_read, "thoughtsTokenCount": used.thinking}
    calls = [{"functionCall": {"name": call.name, "args": call.args}} for call in reply.calls]  # Gemini sends no id.

    def answer(parts, usage, **finish):
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **finish}
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": seen.model}

    whole = answer([{"text": reply.text}] * bool(reply.text) + calls, usage, finishReason="STOP")
    if not reply.text:
        return whole, [whole]
    first, rest = _halves(reply.text)
    opening = answer([{"text": first}], {"promptTokenCount": used.prompt, "totalTokenCount": used.prompt})
    return whole, [opening, answer([{"text": rest}, *calls], usage, finishReason="STOP")]


def _interactions(seen, reply):
    used = reply.usage
    counts = {"input": used.prompt, "cached": used.cache_read, "output": used.output, "thought": used.thinking}
    usage = {f"total_{name}_tokens": count for name, count in counts.items()} | {"total_tokens": used.tokens}
    head = {"id": f"int_{seen.number}", "model": seen.model, "status": "completed", "usage": usage}
    text = {"type": "text", "text": reply.text}
    steps = [({"type": "model_output", "content": [text]}, {"content": []}, text)] * bool(reply.text)
    for call in reply.calls:
        step = {"type": "function_call", "id": call.id, "name": call.name, "arguments": call.args}
        steps.append((step, {"arguments": {}}, {"type": "arguments_delta", "arguments": json.dumps(call.args)}))
    events = []
    for index, (step, empty, delta) in enumerate(steps):
        parts = {"start": {"step": step | empty}, "delta": {"delta": delta}, "stop": {}}
        events += [{"event_type": f"step.{name}", "index": index, **part} for name, part in parts.items()]
    closing = {"event_type": "interaction.completed", "interaction": head}
    return head | {"steps": [step for step, _, _ in steps]}, [*events, closing]


_RENDER = {
    "interactions": _interactions,
    "anthropic": _anthropic,
    "chat": _chat,
    "responses": _responses,
    "gemini": _gemini,
}


def _event_bytes(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def log_message(self, *_):
        pass

    def _serve(self):
        server = self.server
        seen = Seen(
            self.command, self.path, {name.lower(): value for name, value in self.headers.items()}, self._read()
        )
        route = self.path.partition("?")[0]
        if self.command == "POST":
            seen.api = next((api for end, api in _ENDPOINTS.items() if route.endswith(end)), "")
        if seen.api:
            seen.body = json.loads(zlib.decompress(seen.raw, 47) if "content-encoding" in seen.headers else seen.raw)
            seen.number = next(server.numbers)
        server.requests.append(seen)
        if "upgrade" in seen.headers:
            return self._send(426, {"error": {"message": "no WebSocket here"}})
        if not seen.api:
            return self._send(
                200, {"object": "list", "data": [], "models": [], "input_tokens": 100, "totalTokens": 100}
            )
        reply = server.answer(seen)
        if reply.body is not None:
            return self._send(reply.status, reply.body)
        whole, events = _RENDER[seen.api](seen, reply)
        server.billed.append(reply.usage)
        if seen.stream:
            return self._stream(events, reply)
        if reply.midway:
            reply.midway()
        return self._send(200, whole)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _serve

    def _read(self):
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while (chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)) != b"\r\n":
            chunks.append(chunk[:-2])
        return b"".join(chunks)

    def _open(self, status, content_type):
        """Starts the reply. Returns its compressor, if it is to have one."""
        self.send_response(status)
        self.send_header("content-type", content_type)
        if self.server.compress and "gzip" in self.headers.get("accept-encoding", ""):
            self.send_header("content-encoding", "gzip")
            return zlib.compressobj(wbits=31)
        return None

    def _send(self, status, body):
        data = json.dumps(body).encode()
        if packer := self._open(status, "application/json"):
            data = packer.compress(data) + packer.flush()
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def _stream(self, events, reply):
        packer = self._open(200, "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for number, data in enumerate(map(_event_bytes, events[: reply.cut_after])):
            self._chunk(packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH) if packer else data)
            if number == 0 and reply.midway:
                reply.midway()
        if reply.cut_after is not None:
            self.close_connection = True
            return
        if packer:
            self._chunk(packer.flush())
        self._chunk(b"")

    def _chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.flush()


class ModelServer(ThreadingHTTPServer):
    """`requests` is all that it was sent, `calls` the model calls among them, `billed` a Usage for each answer."""

    request_queue_size = 256

    def __init__(self, script=(), *, compress=False, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.compress = script, compress
        self.requests, self.billed, self.numbers = [], [], itertools.count()
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(60,), daemon=True).start()
        return self

    def __exit__(self, *_):
        stopping = threading.Thread(target=self.shutdown)
        stopping.start()
        while stopping.is_alive():  # A connection wakes the loop, which spares it polling.
            with contextlib.suppress(OSError):
                socket.create_connection(self.server_address).close()
            stopping.join(0.01)
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # Clients get killed here all the time.
            super().handle_error(request, client_address)

    def answer(self, seen):
        if callable(self.script):
            answer = self.script(seen)
        else:
            answer = self.script[seen.number] if seen.number < len(self.script) else "done"
        if isinstance(answer, str):
            return Reply(answer)
        if not isinstance(answer, Reply):
            answer = Reply(calls=answer if isinstance(answer, list) else [answer])
        named = [replace(call, id=call.id or f"call_{seen.number}_{n}") for n, call in enumerate(answer.calls)]
        return replace(answer, calls=named)

    @property
    def calls(self):
        return [seen for seen in self.requests if seen.api]

    @property
    def tokens(self):
        return sum(usage.tokens for usage in self.billed)

    def env(self):
        """Points every provider here, with dummy keys, so that no request can go to a real one."""
        bare = ("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL")
        keys = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "CODEX_API_KEY", "OPENROUTER_API_KEY")
        return (
            dict.fromkeys(bare, self.url)
            | dict.fromkeys(("OPENAI_BASE_URL", "OPENROUTER_API_BASE"), f"{self.url}/v1")
            | {"GEMINI_API_BASE": f"{self.url}/v1beta"}
            | dict.fromkeys(keys, "dummy")
        )
