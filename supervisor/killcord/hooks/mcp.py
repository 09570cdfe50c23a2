"""Stands between an MCP client and a stdio server. Tool calls are judged first; every other line passes as it is."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import psutil

from killcord.errors import EXIT_ERROR, KillcordError
from killcord.hooks.gate import Line, content_text, dumps, loads, refusal, unjudged

MAX_LINE_BYTES = 256 << 20
MAX_HELD = 500
_PROMPT_S = 0.01  # A verdict that takes longer is a hold, and is waited for on the side.
_MAX_ROUNDS = 20  # Of a server asking for more input. After that the call counts again.
_LAST_VERDICT_S = 1.0
_IDLE_LINES = 8


@dataclass
class _Call:
    subject: tuple[object, object]  # The tool and its arguments.
    step: int = 0  # 0 if there is none to settle.
    rounds: int = 0
    waiting_on: Line | None = None
    is_cancelled: bool = False


def inherited_socket() -> str:
    """Clients often start servers with most variables removed, but one of our ancestors still has it."""
    if path := os.environ.get("KILLCORD_SOCKET"):
        return path
    for ancestor in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            if path := ancestor.environ().get("KILLCORD_SOCKET"):
                return path
    return ""


class Gateway:
    def __init__(self, command: list[str], find_socket: Callable[[], str], hold_s: float) -> None:
        self.find_socket, self.hold_s = find_socket, hold_s
        self.server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=1 << 16)
        assert self.server.stdin and self.server.stdout
        self._from_server = self.server.stdout
        self._to_server, self._to_client = _Outlet(self.server.stdin), _Outlet(sys.stdout.buffer)
        self._calls: dict[bytes, _Call] = {}  # By request id.
        self._unfinished: deque[_Call] = deque(maxlen=MAX_HELD)  # The server has asked the client for more.
        self._idle: list[Line] = []
        self._held: set[threading.Thread] = set()

    def run(self) -> int:
        """Returns the server's exit status."""
        threading.Thread(target=self._serve_client, daemon=True).start()
        for data in _lines(self._from_server):
            if self._calls:
                with contextlib.suppress(ValueError):
                    for message in _messages(loads(data)):
                        self._settle(message)
            self._to_client.send(data)
        status = self.server.wait()
        return status if status >= 0 else 128 - status

    def _serve_client(self) -> None:
        try:
            for data in _lines(sys.stdin.buffer):
                self._from_client(data)
        finally:
            # The client is leaving. A verdict that was merely slow may still come; nobody waits out a hold.
            deadline = time.monotonic() + _LAST_VERDICT_S
            for thread in list(self._held):
                thread.join(max(0.0, deadline - time.monotonic()))
            for call in list(self._calls.values()):
                self._cancel_hold(call)
            self._to_server.close()

    def _from_client(self, data: bytes) -> None:
        try:
            parsed = loads(data)
        except ValueError as error:  # The server might yet read a tool call into it.
            if data.strip():
                self._answer(None, error={"code": -32700, "message": f"killcord: {error}"})
            return None
        messages = _messages(parsed)
        if not any(message.get("method") in ("tools/call", "notifications/cancelled") for message in messages):
            return self._to_server.send(data)
        for message in messages:  # A batch, which old versions allow, goes on as single messages.
            single = data if message is parsed else dumps(message) + b"\n"
            params = message["params"] if isinstance(message.get("params"), dict) else {}
            if message.get("method") == "tools/call":
                self._call(message, params, single)
                continue
            if message.get("method") == "notifications/cancelled":
                self._cancel(dumps(params.get("requestId")))
            self._to_server.send(single)
        return None

    def _call(self, message: dict[str, Any], params: dict[str, Any], data: bytes) -> None:
        kind, args = params.get("name", ""), params.get("arguments") or {}
        call = _Call((kind, args))
        if "inputResponses" in params or "requestState" in params:
            earlier = next((it for it in self._unfinished.copy() if it.subject == call.subject), None)
            if earlier:
                self._unfinished.remove(earlier)
                self._calls[dumps(message.get("id"))] = earlier
                return self._to_server.send(data)
        try:
            if len(self._held) >= MAX_HELD:
                raise OSError(f"{MAX_HELD} calls are held already")
            line = call.waiting_on = self._line()
            line.send_act("mcp", kind, args)
        except (OSError, KillcordError) as problem:
            return self._refuse(message, unjudged(problem))
        self._calls[dumps(message.get("id"))] = call
        if _is_readable(line, _PROMPT_S):
            return self._obey(call, line, message, data)
        thread = threading.Thread(target=self._obey, args=(call, line, message, data), daemon=True)
        self._held.add(thread)
        return thread.start()

    def _obey(self, call: _Call, line: Line, message: dict[str, Any], data: bytes) -> None:
        try:
            reply = line.reply()
        except (OSError, ValueError) as problem:
            reply, call.waiting_on = unjudged(problem), None
        with self._to_server.lock:  # A cancellation comes either before the call is passed on, or after.
            if call.waiting_on and not call.is_cancelled:
                self._release(line)
            call.waiting_on, call.step = None, reply.get("id", 0)
            if call.is_cancelled:
                self._done(call)
            elif reply.get("verdict") == "allow":
                self._to_server.send(data)
        if not call.is_cancelled and reply.get("verdict") != "allow":
            self._calls.pop(dumps(message.get("id")), None)
            self._refuse(message, reply)
        self._held.discard(threading.current_thread())

    def _cancel(self, request_id: bytes) -> None:
        with self._to_server.lock:
            if call := self._calls.pop(request_id, None):
                if call.waiting_on:
                    self._cancel_hold(call)
                else:
                    self._done(call)

    def _cancel_hold(self, call: _Call) -> None:
        """Hanging up cancels a hold, uncharged."""
        if line := call.waiting_on:
            call.is_cancelled = True
            with contextlib.suppress(OSError):
                line.sock.shutdown(socket.SHUT_RDWR)

    def _settle(self, message: dict[str, Any]) -> None:
        if "method" in message or not (call := self._calls.pop(dumps(message.get("id")), None)):
            return
        result = message["result"] if isinstance(message.get("result"), dict) else {}
        if result.get("resultType") == "input_required" and call.rounds < _MAX_ROUNDS:
            # Its step ends here, since the client may never come back, but the next round is the same action.
            self._done(call, result.get("inputRequests"))
            self._unfinished.append(_Call(call.subject, rounds=call.rounds + 1))
        else:
            self._done(
                call, message.get("error") or content_text(result), "error" in message or bool(result.get("isError"))
            )

    def _done(self, call: _Call, result: object = None, error: bool = False) -> None:
        """The call has happened, so its result goes to the client whether or not this gets through."""
        if call.step:
            with contextlib.suppress(OSError, ValueError, KillcordError):
                line = self._line()
                line.send_done({"id": call.step}, result, error)
                line.reply()
                self._release(line)

    def _line(self) -> Line:
        with contextlib.suppress(IndexError):
            while _is_readable(line := self._idle.pop(), 0):  # Its supervisor has gone.
                line.sock.close()
            return line
        return Line(self.find_socket(), self.hold_s)

    def _release(self, line: Line) -> None:
        if len(self._idle) < _IDLE_LINES:
            self._idle.append(line)
        else:
            line.sock.close()

    def _refuse(self, message: dict[str, Any], reply: dict[str, Any]) -> None:
        """As a result and not a protocol error, which a client need not show to the model."""
        if "id" in message:
            content = [{"type": "text", "text": refusal(reply)}]
            self._answer(message["id"], result={"resultType": "complete", "content": content, "isError": True})

    def _answer(self, request_id: object, **body: object) -> None:
        self._to_client.send(dumps({"jsonrpc": "2.0", "id": request_id, **body}) + b"\n")


class _Outlet:
    """Whole lines from any thread. If the reader has gone, the end of its other pipe ends the session."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.lock = stream, threading.RLock()

    def send(self, data: bytes) -> None:
        with self.lock, contextlib.suppress(OSError, ValueError):
            self.stream.write(data)
            self.stream.flush()

    def close(self) -> None:
        with self.lock, contextlib.suppress(OSError):
            self.stream.close()


def _lines(stream: IO[bytes]) -> Iterator[bytes]:
    while data := stream.readline(MAX_LINE_BYTES):
        if len(data) == MAX_LINE_BYTES:
            print(f"killcord: an MCP message is over {MAX_LINE_BYTES >> 20} MiB. Closing.", file=sys.stderr, flush=True)
            os._exit(EXIT_ERROR)
        yield data


def _messages(parsed: object) -> list[dict[str, Any]]:
    return [message for message in (parsed if isinstance(parsed, list) else [parsed]) if isinstance(message, dict)]


def _is_readable(line: Line, within_s: float) -> bool:
    poll = select.poll()
    poll.register(line.sock, select.POLLIN)
    return bool(poll.poll(within_s * 1000))
