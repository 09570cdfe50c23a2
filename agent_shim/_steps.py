"""Actions and turns: ask, do, report."""

from __future__ import annotations

import os
from collections.abc import Awaitable

from agent_shim import _link
from agent_shim._errors import BadRequest, refusal
from agent_shim._runs import current_run, leave_ended_run
from agent_shim._values import MAX_LINE_BYTES, abridged, describe_error, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from decimal import Decimal
    from typing import Any, TypeVar

    from agent_shim._link import Link, Reply

    Self = TypeVar("Self", bound="Step")

FOREVER = 1e9
MAX_NAME_CHARS = 256
_NO_RESULT = object()
_CHECK_IT = {"verdict": "unknown"}


class Step:
    """An action, for `with` or `async with`. Entering asks, and raises unless it is allowed. Leaving reports.

    Set `result` inside the block: loop rules tell progress from repetition by it.

    pace: hold the action until it is allowed, at the cadence that its limits imply.
    wait: seconds to wait for a person's approval, or for another caller with this key.
    hold: seconds after which an action that a rule is holding is refused. No bound by default.
    key: the action happens at most once for this key. An exception in the block leaves its outcome unknown.
    check: looks into an unknown outcome. It returns the result (or True) if the action happened, False if it
        surely did not, and None if it cannot tell.
    call: the model's id for this tool call, by which killcord knows it when the proxy sees it too.
    """

    id = 0
    result: Any = _NO_RESULT
    error = False
    _is_open = False
    _check: Callable[[], object] | None = None
    _link: Link | None = None  # A keyed action counts as running for as long as this stays open.
    _spent: dict[str, Any] = {}

    def __init__(
        self,
        kind: str,
        args: object = None,
        *,
        pace: bool = False,
        wait: float = 0,
        hold: float | None = None,
        key: str | None = None,
        check: Callable[[], object] | None = None,
        call: str | None = None,
    ) -> None:
        request: dict[str, Any] = {"op": "act", "kind": kind}
        self._request = request
        if args is not None:
            request["args"] = args
        if pace:
            request["pace"] = True
        if wait:
            request["wait"] = min(wait, FOREVER)
        if hold is not None:
            request["hold"] = min(hold, FOREVER)
        if call:
            request["call"] = call[:MAX_NAME_CHARS]
        if key is not None:
            if not isinstance(key, str):
                raise TypeError(f"`key` must be a str that is the same in every process, not {type(key).__name__}.")
            request["key"], request["check"], self._check = key, check is not None, check
        elif check:
            raise TypeError("`check` looks into a keyed action. Give a `key` too.")

    def __enter__(self: Self) -> Self:
        self._promise_report()
        return self._ask()

    async def __aenter__(self: Self) -> Self:
        self._promise_report()
        return await self._ask_async()

    def _promise_report(self) -> None:
        """So that identical calls in flight together are not taken for a loop."""
        if "args" in self._request:
            self._request["reports"] = True

    def _ask(self: Self) -> Self:
        line = self._line()
        link = _link.take()
        reply = link.ask(line)
        while reply == _CHECK_IT and self._check:
            with _Checking(link, self._request["key"]) as checking:
                checking.finding = not_awaitable(self._check())
            reply = link.ask(checking.line())
            if reply.get("ok"):
                reply = link.ask(line)
        return self if self._admitted(link, reply) else self._ask()

    async def _ask_async(self: Self) -> Self:
        line = self._line()
        if "key" not in self._request:
            return self if self._admitted(None, await _link.ask_async(line)) else await self._ask_async()
        link = await _link.take_async()
        reply = await link.ask_async(line)
        while reply == _CHECK_IT and self._check:
            with _Checking(link, self._request["key"]) as checking:
                checking.finding = await awaited(self._check())
            reply = await link.ask_async(checking.line())
            if reply.get("ok"):
                reply = await link.ask_async(line)
        return self if self._admitted(link, reply) else await self._ask_async()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if report := self._report(error):
            link = self._link or _link.take()
            reply = link.ask(sendable(report))
            if _is_too_deep(reply):
                reply = link.ask(_abridged(report))
            self._reported(link, reply)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if report := self._report(error):
            link = self._link or await _link.take_async()
            reply = await link.ask_async(sendable(report))
            if _is_too_deep(reply):
                reply = await link.ask_async(_abridged(report))
            self._reported(link, reply)

    def done(self, result: object = _NO_RESULT, *, error: bool = False) -> None:
        """Reports how the step that `act` returned has ended."""
        self.result, self.error = result, error
        self.__exit__(None, None, None)

    async def done_async(self, result: object = _NO_RESULT, *, error: bool = False) -> None:
        self.result, self.error = result, error
        await self.__aexit__(None, None, None)

    def spent(
        self,
        *,
        tokens: int | None = None,
        input_tokens: int = 0,
        output_tokens: int = 0,
        usd: float | Decimal | None = None,
    ) -> None:
        """What the step cost in all, to be reported when it ends. Give `tokens`, or its two parts."""
        self._spent = {"tokens": tokens, "input_tokens": input_tokens, "output_tokens": output_tokens}
        self._spent["usd"] = None if usd is None else str(usd)

    def _line(self) -> bytes:
        if self._is_open:
            raise RuntimeError("this step is under way already. `act` has asked; for a block, use `with step(...)`.")
        run = current_run()
        return _link.within_limit(encode({**self._request, "run": run} if run else self._request))

    def _admitted(self, link: Link | None, reply: Reply) -> bool:
        """False if it has to ask again, because its run ended first."""
        is_allowed = reply.get("verdict") == "allow"
        if is_allowed and "key" in self._request:
            self._link = link
        elif link:
            link.release()
        if not is_allowed:
            if leave_ended_run(reply.get("error", "")):
                return False
            raise refusal(reply)
        self.id, self._is_open, self._pid = reply["id"], True, os.getpid()
        return True

    def _report(self, error: BaseException | None) -> dict[str, Any] | None:
        # An id of 0 means that another gateway reports this step. A forked child leaves it to its parent.
        was_open, self._is_open = self._is_open, False
        if not (was_open and self.id) or self._pid != os.getpid():
            return None
        report = {"op": "done", "id": self.id, **self._spent}
        if self.result is not _NO_RESULT:
            report["result"] = self.result
        if self.error:
            report["error"] = True
        # A cancelled step did not succeed.
        if error is not None and not isinstance(error, (GeneratorExit, SystemExit)):
            report.update(result=describe_error(error), error=True)
        if error is not None and self._link:
            report["unknown"] = True
        return report

    def _reported(self, link: Link, reply: Reply) -> None:
        self._link = None
        if "error" in reply:
            link.close()
            raise BadRequest(reply["error"])
        link.release()


class _Checking:
    """Surrounds the caller's check. One that fails cannot tell; one that is interrupted gives up the key."""

    finding: object = None

    def __init__(self, link: Link, key: str) -> None:
        self.link, self.key = link, key

    def __enter__(self) -> _Checking:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            import logging

            logging.getLogger("agent_shim").warning("the check of %r failed", self.key, exc_info=error)
        elif error:
            self.link.close()
        return isinstance(error, Exception)

    def line(self) -> bytes:
        # Only False itself clears the way for a second try: an empty list may come from a service that is down.
        finding = self.finding
        is_empty = finding is None or (isinstance(finding, (str, int, list, tuple, dict, set)) and not finding)
        happened = False if finding is False else None if is_empty else True
        return sendable({"op": "resolve", "key": self.key, "happened": happened, "result": finding})


def sendable(report: dict[str, Any]) -> bytes:
    """The work is done by now, so its result must not be a reason to fail."""
    line = encode(report)
    return line if len(line) <= MAX_LINE_BYTES else _abridged(report)


def _abridged(report: dict[str, Any]) -> bytes:
    return encode({**report, "result": abridged(report["result"])})


def _is_too_deep(reply: Reply) -> bool:
    return "levels deep" in reply.get("error", "")


def not_awaitable(value: Any) -> Any:
    if isinstance(value, Awaitable):
        if hasattr(value, "close"):  # Or Python would also warn that it was never awaited.
            value.close()
        raise TypeError("an async function was given to a sync call. Use `once_async` or `async with`.")
    return value


async def awaited(value: Any) -> Any:
    return await value if isinstance(value, Awaitable) else value
