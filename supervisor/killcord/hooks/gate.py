"""Puts one tool call to the supervisor. As a script it is the hook: `gate.py CLIENT HOLD_S SOCKET < event.json`.

It runs twice for every tool call, and under any Python from 3.9 that the agent's user can read. So it stands alone
and imports only C modules: `json`, `socket` or `typing` would each cost more than all the rest.
"""

import _json
import _socket
import posix
import sys
from _blake2 import blake2b

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

ABANDONED, UNNAMED = "*", "~"  # As in engine/sightings.py.
REPLY_WITHIN_S = 5.0  # Beyond the hold.
EXIT_BLOCK = 2
HOLDS_BY_HAND_S = {"claude": 540, "codex": 540, "gemini": 50}  # After its default timeout, a client runs the call.
_MAX_TEXT_CHARS = 1 << 14
_MAX_RESULT_BYTES = 1 << 18

_BEFORE = ("PreToolUse", "BeforeTool")
_AFTER = ("PostToolUse", "PostToolUseFailure", "AfterTool")
# A person has the floor. A call that waits on them, or that they declined, must not run out its `call_time`.
_PAUSES = ("PermissionRequest", "Notification", "Stop", "StopFailure", "AfterAgent")
_SHELLS = ("Bash", "run_shell_command")
# These differ between two runs of a call that achieved the same.
_VOLATILE_FIELDS = (
    "agentId", "backgroundTaskId", "durationMs", "durationSeconds", "persistedOutputPath", "totalDurationMs",
    "totalTokens", "usage",
)  # fmt: skip
_NOISE_LINES = ("Process Group PGID: ", "Background PIDs: ", "</untrusted_context>")


class _Dialect:
    strict = False
    object_hook = object_pairs_hook = None
    parse_float, parse_int, parse_constant = float, int, str


_scan: "Any" = _json.make_scanner(_Dialect)  # type: ignore[arg-type]
_emit: "Any" = _json.make_encoder(None, str, _json.encode_basestring, None, ":", ",", True, False, True)


def loads(data: bytes) -> "Any":
    text = data.decode(errors="replace").lstrip("\ufeff \t\r\n")
    try:
        value, end = _scan(text, 0)
        if not text[end:].strip():
            return value
    except (StopIteration, RecursionError, SystemError):  # The last is a syntax error with `json` not loaded.
        pass
    raise ValueError("not one JSON value")


def dumps(value: object) -> bytes:
    """Half a character, which JavaScript leaves when it clips text, becomes a question mark."""
    return "".join(_emit(value, 0)).encode(errors="replace")


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=8).hexdigest()


def _clipped(value: object, depth: int = 3) -> object:
    """Only a result's start and whether it changed matter, so a long text is sent as its start and a digest."""
    if isinstance(value, str) and len(value) > _MAX_TEXT_CHARS:
        return value[:1024] + _digest(value.encode(errors="replace"))
    if depth and isinstance(value, dict):
        return {name: _clipped(item, depth - 1) for name, item in value.items()}
    return [_clipped(item, depth - 1) for item in value] if depth and isinstance(value, list) else value


class Line:
    """A connection to the supervisor. Whatever goes wrong on it is an OSError or a ValueError."""

    def __init__(self, path: str, hold_s: float) -> None:
        if not path:
            raise OSError("this agent was not started by `killcord run`")
        self.hold_s = hold_s
        self.sock = _socket.socket(_socket.AF_UNIX)
        self.sock.settimeout(hold_s + REPLY_WITHIN_S)
        self.sock.connect(path)

    def send_act(self, source: str, kind: str, args: object, call: "str | None" = None) -> None:
        act = {"op": "act", "source": source, "kind": kind, "args": args, "call": call}
        self.sock.sendall(dumps({**act, "hold": self.hold_s, "wait": self.hold_s}) + b"\n")

    def send_done(self, step: "dict[str, object]", result: object = None, error: bool = False) -> None:
        """`step` has its `id` or its `call`."""
        data = dumps(_clipped(result))
        if len(data) > _MAX_RESULT_BYTES:
            data = dumps(_clipped(data.decode()))
        head = dumps({**step, "op": "done", "error": error})
        self.sock.sendall(head + b"\n" if result is None else b'%b,"result":%b}\n' % (head[:-1], data))

    def reply(self) -> "dict[str, Any]":
        data = b""
        while not data.endswith(b"\n"):
            if not (more := self.sock.recv(65536)):
                raise OSError("the supervisor hung up")
            data += more
        return dict(loads(data))


def refusal(reply: "dict[str, Any]") -> str:
    """What to tell the model about a call that was not allowed."""
    if reply.get("verdict") == "pending":
        return (
            f"killcord: this call waits for a person's approval (request {reply['approval']}) and has not run. "
            "Do not work around it. Do other work or say that you are waiting; the same call passes once approved."
        )
    return f"killcord: this call has not run. {reply.get('reason') or reply.get('error') or reply}"


def unjudged(problem: BaseException) -> "dict[str, Any]":
    return {"verdict": "stop", "reason": f"It could not be checked ({problem}). Stop, and tell the user."}


def _call(event: "dict[str, Any]") -> "tuple[str, object, str]":
    """The kind, arguments and id of the tool call that an event is about."""
    kind, args = event["tool_name"], event.get("tool_input", {})
    if kind in _SHELLS and isinstance(args, dict):
        args.pop("description", None)  # The model words it afresh each time, and it does nothing.
    return kind, args, event.get("tool_use_id") or f"{UNNAMED}{kind[:200]} {_digest(dumps(args))}"


def content_text(result: "Any") -> object:
    """An MCP result's text if that is all it holds, so that the loop rule can tell an empty one."""
    blocks = result.get("content") if isinstance(result, dict) else result
    if isinstance(blocks, list) and all(isinstance(it, dict) and it.get("type") == "text" for it in blocks):
        text = "".join(str(block.get("text")) for block in blocks)
        return text or (isinstance(result, dict) and result.get("structuredContent")) or ""
    return result


def _outcome(event: "dict[str, Any]", args: object) -> "tuple[object, bool]":
    """A call's result as the loop rule should see it, and whether it failed."""
    kind, output, failed = event["tool_name"], event.get("tool_response", event.get("error")), "error" in event
    if isinstance(output, dict):
        failed = bool(output.get("error") or output.get("isError"))
        if "llmContent" in output:
            output = output["llmContent"]
        elif kind == "Bash" and "stdout" in output:
            output = f"{output['stdout']}{output.get('stderr') or ''}"
        else:
            output = {name: value for name, value in output.items() if name not in _VOLATILE_FIELDS}
    if kind.startswith("mcp_"):
        output = content_text(output)
    # What one subagent, or the work on one prompt, has seen already is news to another.
    reader = [event[name] for name in ("agent_id", "prompt_id", "turn_id") if name in event]
    if kind in _SHELLS and isinstance(output, str):
        lines = output.removeprefix("<untrusted_context>\n").rsplit("\n", 8)
        failed |= kind != "Bash" and any(line.startswith("Exit Code: ") for line in lines)
        output = "\n".join(line for line in lines if not line.startswith(_NOISE_LINES))
        if len(output) < 100 and (not output or "(empty)" in output or output[:-1] == "Exit code "):
            reader.append(args)  # Two commands that fail in silence have not met the same error.
    elif not output:
        return output, failed
    if not reader or (isinstance(output, str) and output.strip() in ("[]", "{}")):
        return output, failed
    tag = f"[context {_digest(dumps(reader))[:4]}]"
    return f"{output} {tag}".lstrip() if isinstance(output, str) else [output, tag], failed


def _block(client: str, reply: "dict[str, Any]") -> int:
    """Status 2 with text is the one answer that blocks in all three clients, whatever else a shell prints."""
    reason = refusal(reply)
    answer: dict[str, object] = {"decision": "deny", "reason": reason}
    if client != "gemini":
        decision = {"hookEventName": "PreToolUse", "permissionDecision": "deny", "permissionDecisionReason": reason}
        answer = {"hookSpecificOutput": decision}
    if reply.get("verdict") == "stop" and client != "codex":  # Codex takes this field for a fault in the hook.
        answer.update({"continue": False, "stopReason": reason})
    sys.stdout.buffer.write(dumps(answer) + b"\n")
    sys.stderr.buffer.write(reason.encode(errors="replace") + b"\n")
    return EXIT_BLOCK


def _report(event: "dict[str, Any]", path: str) -> None:
    line = Line(path, 0)
    if event["hook_event_name"] in _AFTER:
        _, args, call = _call(event)
        line.send_done({"call": call}, *_outcome(event, args))
        line.reply()
        return
    if event.get("error") == "account_on_hold":
        line.sock.sendall(b'{"op":"observe","signal":"lockout","detail":"Claude Code says the account is on hold"}\n')
    while True:
        line.send_done({"call": ABANDONED})
        if not line.reply().get("ok"):
            return


def main(client: str, hold_s: float, path: str) -> int:
    """An allowed call gets silence, never `allow`, which would be a grant over the user's own permission rules."""
    name = ""
    try:
        event = loads(sys.stdin.buffer.read())
        name = event["hook_event_name"]
        if name in _BEFORE:
            line = Line(path, hold_s)
            line.send_act("hook", *_call(event))
            reply = line.reply()
            return 0 if reply.get("verdict") == "allow" else _block(client, reply)
        if name in _AFTER or name in _PAUSES:
            _report(event, path)
    except Exception as problem:
        # After the fact there is nothing to block, and blocking `Stop` would force the agent to go on.
        if not name or name in _BEFORE:
            return _block(client, unjudged(problem if name else ValueError("the hook's input is not a hook event")))
    return 0


if __name__ == "__main__":
    status = main(sys.argv[1], float(sys.argv[2]), sys.argv[3])
    sys.stderr.flush()
    sys.stdout.flush()
    posix._exit(status)  # Tidying up would take a tenth of the time.
