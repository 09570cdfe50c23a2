"""Model calls. Each is counted once: by killcord's proxy if it goes through it, and from here if it does not."""

from __future__ import annotations

import sys
from contextvars import ContextVar

from agent_shim._runs import PROXY
from agent_shim._steps import FOREVER, MAX_NAME_CHARS, Step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from decimal import Decimal
    from typing import Any

_SDKS = ("openai", "anthropic", "google.genai", "litellm")  # They take their base URL from what killcord sets.

find_current: ContextVar[Callable[[], Turn | None]] = ContextVar("agent_shim.turn", default=lambda: None)
_unseen_models: set[str | None] = set()  # Called by some means that _proxy.py does not watch.


class Turn(Step):
    """A model call, for `with` or `async with`. Give its cost with `spent`.

    While the proxy is on, asking is put off until the request shows where it is going.
    """

    _is_put_off = _tried_proxy = _proxy_billed = False
    _stop: BaseException | None = None
    _usage: dict[str, int] = {}

    def __init__(self, model: str | None = None, *, hold: float | None = None) -> None:
        self.model = model[:MAX_NAME_CHARS] if model else None
        self._request = {"op": "turn", "model": self.model, "hold": None if hold is None else min(hold, FOREVER)}

    def __enter__(self) -> Turn:
        if not self._puts_off():
            super().__enter__()
        return self._made_current()

    async def __aenter__(self) -> Turn:
        if not self._puts_off():
            await super().__aenter__()
        return self._made_current()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._went_unseen(error):
            super().__enter__()
        super().__exit__(kind, error, traceback)
        self._raise_lost_stop(error)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._went_unseen(error):
            await super().__aenter__()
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

    def _raise_lost_stop(self, error: BaseException | None) -> None:
        """A stop raised inside the HTTP client has a framework to cross. LangChain makes it an AttributeError."""
        stop, self._stop = self._stop, None
        if stop and (error is None or isinstance(error, Exception)):
            raise stop from None

    def _made_current(self) -> Turn:
        self._outer = find_current.get()
        find_current.set(self._itself)
        return self

    def _itself(self) -> Turn:
        return self

    def _puts_off(self) -> bool:
        self._proxy_billed = self._is_put_off = False
        if PROXY:
            from agent_shim import _proxy

            _proxy.watch_clients()
            self._is_put_off = self.model not in _unseen_models and any(name in sys.modules for name in _SDKS)
        return self._is_put_off

    def _saw_request(self, to_proxy: bool) -> bool:
        """Returns whether this turn has to be asked for now."""
        was_put_off, self._is_put_off = self._is_put_off, False
        if to_proxy:
            _unseen_models.discard(self.model)
            self._tried_proxy = True
            return False
        return (was_put_off or self._tried_proxy) and not (self._proxy_billed or self._is_open)

    def _went_unseen(self, error: BaseException | None) -> bool:
        if find_current.get() == self._itself:
            find_current.set(self._outer)
        was_put_off, self._is_put_off, self._tried_proxy = self._is_put_off, False, False
        if was_put_off and error is None:
            _unseen_models.add(self.model)
        return was_put_off and (error is None or isinstance(error, Exception))

    def _report(self, error: BaseException | None) -> dict[str, Any] | None:
        if self._proxy_billed:
            self._spent = {}
        elif PROXY and self._is_open and any(self._usage.values()) and self._spent.get("usd", 0) is None:
            from agent_shim import _proxy

            self._spent.update(_proxy.price(self._spent["model"] or "unknown", self._usage))
        return super()._report(error)
