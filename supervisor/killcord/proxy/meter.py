"""Tells the supervisor about one model call: the tool calls that it answers, the turn, and then the bill."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import Any

from killcord import protocol
from killcord.config.schema import Config
from killcord.engine.consent import needs_approval
from killcord.errors import RequestError
from killcord.proxy.apis import Api, ToolCall
from killcord.proxy.bills import Bill, Bills
from killcord.proxy.link import Line
from killcord.proxy.prices import Prices
from killcord.proxy.prompt import Prompt
from killcord.proxy.refusals import Refused
from killcord.proxy.tool_calls import Outstanding
from killcord.text import digest

MAX_HOLD_S = 240.0  # Node's fetch, and so most coding agents, wait 300 s for a reply to begin.
_TIMEOUT_HEADERS = ("x-stainless-read-timeout", "x-stainless-timeout", "x-server-timeout")
_GEMINI_CLI_TIMEOUT = "60"  # It sends none.
_LATE_ANSWER_S = 2.0  # Hanging up on a busy supervisor that then allows the call would cost its whole reservation.
_MAX_VALUE_BYTES = 1 << 20
_WARN_AGAIN_AFTER_S = 3600.0
_MAX_TOPICS = 1000


class Books:
    """What outlasts a call."""

    def __init__(self, config: Config, lanes: list[str]) -> None:
        self.config = config
        self.bills = Bills(Prices(config.price))
        self.outstanding = {lane: Outstanding() for lane in lanes}
        self._warned: dict[str, float] = {}

    async def warn(self, line: Line, topic: str, text: str) -> None:
        now = time.monotonic()
        if now >= self._warned.get(topic, now) and (topic in self._warned or len(self._warned) < _MAX_TOPICS):
            self._warned[topic] = now + _WARN_AGAIN_AFTER_S
            await line.ask(protocol.Notify(topic[:256], text))


class Meter:
    def __init__(self, books: Books, line: Line, lane: str, prompt: Prompt, origin: str) -> None:
        self.books, self.line, self.lane, self.prompt, self.origin = books, line, lane, prompt, origin
        self.reply: Api = prompt.api()
        self._run: str | None = None
        self._turn = 0
        self._admitted_at = self._deadline = 0.0

    async def admit(self, headers: Mapping[str, str]) -> None:
        """Raises Refused unless the call may be made."""
        self._deadline = time.monotonic() + _patience(headers)
        self._run = _name(headers.get("x-killcord-run-id"))
        if not self._run and (name := _name(headers.get("x-killcord-run"))):
            self._run = (await self._ask(protocol.Begin(name=name, implicit=True)))["run"]
        await self._report_tool_calls()
        tokens, usd = self.books.bills.reserve(self.prompt, self.origin)
        turn = protocol.Turn(self._run, _name(self.prompt.model), tokens, usd, source="proxy")
        turn.call = _name(headers.get("x-killcord-turn-id"))
        try:
            self._turn = (await self._ask(turn))["id"]
        except asyncio.CancelledError:  # The client hung up. An allow may be on its way, for a call never to be made.
            with contextlib.suppress(TimeoutError):
                self._turn = (await asyncio.wait_for(self.line.answer(), _LATE_ANSWER_S)).get("id", 0)
            await self.settle(is_free=True)
            raise
        self._admitted_at = time.monotonic()

    async def _ask(self, request: protocol.Act | protocol.Turn | protocol.Begin) -> dict[str, Any]:
        request.lane, request.hold = self.lane, max(0.0, self._deadline - time.monotonic())
        answer = await self.line.ask(request)
        if "error" in answer and self._run and not isinstance(request, protocol.Begin):
            self._run = request.run = None  # The run has ended. The call still counts against the agent.
            return await self._ask(request)
        if "error" in answer:
            raise Refused(answer["error"])
        if answer.get("rule") == "reserved":  # Nothing is used up, so this one is worth retrying.
            raise Refused(answer["reason"], 429)
        if answer.get("verdict", "allow") != "allow":
            raise Refused(answer["reason"], verdict=answer["verdict"])
        return answer

    async def _report_tool_calls(self) -> None:
        """Every call and then every result, so that the loop rule sees a parallel batch as one try."""
        outstanding = self.books.outstanding[self.lane]
        answered = outstanding.take_answered(self.prompt)
        steps: list[int] = []
        try:
            for call, _ in answered:
                steps.append(await self._act(call))
        finally:
            # Those not let through stay outstanding, or sending the request again would get it past a refusal.
            outstanding.expect([call for call, _ in answered[len(steps) :]])
            for step, (_, result) in zip(steps, answered, strict=False):
                if step and self.line.is_idle:
                    await self.line.ask(protocol.Done(step, result=_fit(result.value), error=result.error))

    async def _act(self, call: ToolCall) -> int:
        """Returns 0 if a hook or the shim has reported the call already."""
        kind = _name(call.name) or "unnamed"
        act = protocol.Act(kind, _fit(call.args), self._run, source="proxy", call=_name(call.id))
        step: int = (await self._ask(act))["id"]
        if step and needs_approval(self.books.config.approval, kind, act.args):
            text = (
                f"{kind} needs approval, but RAN WITHOUT IT: only the proxy saw the call, and that is too late to "
                "stop it. Have the agent ask through hooks, `killcord mcp` or the shim."
            )
            await self.books.warn(self.line, f"proxy:ungated:{kind}", text)
        return step

    async def settle(self, *, is_free: bool = False) -> None:
        """Does nothing the second time."""
        if not (turn := self._turn):
            return
        self._turn, reply = 0, self.reply
        bill = Bill(self.prompt.model)
        if not is_free:
            bill = self.books.bills.settle(self.prompt, reply, self.origin, time.monotonic() - self._admitted_at)
            self.books.outstanding[self.lane].expect(reply.calls)
        done = protocol.Done(turn, error=is_free or bool(reply.error) or not reply.is_final, usd=bill.usd)
        done.input_tokens, done.output_tokens = bill.input_tokens, bill.output_tokens
        done.model, done.estimated = _name(bill.model), bool(bill.warnings)
        if "error" in await self.line.ask(done):
            self.line.is_idle = False  # Once the line closes, the call costs what it reserved.
        for topic, text in bill.warnings.items():
            await self.books.warn(self.line, topic, text)


def _patience(headers: Mapping[str, str]) -> float:
    """Half of the client's timeout, which the official SDKs send. The call itself needs the other half."""
    stated = [headers.get(name, "") for name in _TIMEOUT_HEADERS]
    stated += [_GEMINI_CLI_TIMEOUT] * ("GeminiCLI" in headers.get("user-agent", ""))
    return min([MAX_HOLD_S, *(float(it) / 2 for it in stated if it.replace(".", "", 1).isdecimal())])


def _name(text: object) -> str | None:
    """A long name keeps its identity."""
    data = str(text or "").encode(errors="backslashreplace")
    return (data if len(data) <= 256 else data[:200] + digest(data).encode()).decode(errors="ignore") or None


def _fit(value: Any) -> Any:
    """What is too large or too deep for the socket is sent as its start and its digest, which compare alike."""
    data = protocol.encode(value)
    if len(data) <= _MAX_VALUE_BYTES:
        with contextlib.suppress(RequestError):
            if data.count(b"[") + data.count(b"{") > protocol.MAX_NESTING:
                protocol.decode(protocol.encode(protocol.Done(1, result=value)))
            return value
    return f"{data[:1000].decode(errors='ignore')} {digest(data)}"
