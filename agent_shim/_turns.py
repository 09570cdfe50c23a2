"""Model calls. If one goes through killcord's proxy, that takes the turn over and sends the bill."""

from __future__ import annotations

from contextvars import ContextVar

from agent_shim._runs import watch_http
from agent_shim._steps import FOREVER, MAX_NAME_CHARS, Step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from decimal import Decimal
    from typing import Any

find_current: ContextVar[Callable[[], Turn | None]] = ContextVar("agent_shim.turn", default=lambda: None)


class Turn(Step):
    """A model call, for `with` or `async with`. Give its cost with `spent`."""

    _proxy_billed = False
    _stop: BaseException | None = None
    _usage: dict[str, int] = {}

    def __init__(self, model: str | None = None, *, hold: float | None = None) -> None:
        self.model = model[:MAX_NAME_CHARS] if model else None
        self._request = {"op": "turn", "model": self.model, "hold": None if hold is None else min(hold, FOREVER)}

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        self._raise_lost_stop(error)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await super().__aexit__(kind, error, traceback)
        self._raise_lost_stop(error)

    def spent(
        self,
        *,
        tokens: int | None = None,
        input_tokens: int = 0,
        output_tokens: int = 0,
        usd: float | Decimal | None = None,
        cache_read_tokens: int = 0,
        cache_write_tokens: int = 0,
        model: str | None = None,
    ) -> None:
        """`input_tokens` includes the cached ones. With no `usd`, the proxy is asked for the price, if it is on.

        `model` is the one that answered, if it is not the one that was asked for.
        """
        super().spent(tokens=tokens, input_tokens=input_tokens, output_tokens=output_tokens, usd=usd)
        self._spent["model"] = model[:MAX_NAME_CHARS] if model else self.model
        self._usage = {"input": input_tokens, "output": output_tokens}
        self._usage.update(cache_read=cache_read_tokens, cache_write=cache_write_tokens)

    def _admitted(self, link: Any, reply: dict[str, Any]) -> bool:
        if not super()._admitted(link, reply):
            return False
        self._proxy, self._proxy_billed, self._stop = watch_http(), False, None
        self._outer = find_current.get()
        find_current.set(self._itself)
        return True

    def _itself(self) -> Turn | None:
        return self if self._is_open else None

    def _report(self, error: BaseException | None) -> dict[str, Any] | None:
        if find_current.get() == self._itself:
            find_current.set(self._outer)
        if self._proxy_billed:
            self._spent = {}
        elif self._is_open and self._proxy and any(self._usage.values()) and self._spent["usd"] is None:
            self._spent.update(self._proxy.price(self._spent["model"] or "unknown", self._usage))
        return super()._report(error)

    def _raise_lost_stop(self, error: BaseException | None) -> None:
        """A stop raised inside the HTTP client has a framework to cross. LangChain makes it an AttributeError."""
        if self._stop and (error is None or isinstance(error, Exception)):
            raise self._stop from None
