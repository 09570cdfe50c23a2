"""What the framework adapters share."""

from __future__ import annotations

import functools
import logging

from agent_shim._steps import Step
from agent_shim._turns import Turn


class ToolStep(Step):
    """A tool call. `pauses` are the exceptions by which a framework steers, and which are no failure of the tool."""

    pauses: tuple[type[BaseException], ...] = ()

    def _report(self, error: BaseException | None) -> dict[str, object] | None:
        return super()._report(None if isinstance(error, self.pauses) else error)


def record_usage(
    turn: Turn, input_tokens: int, output_tokens: int, cache_read: int, cache_write: int, model: str | None = None
) -> None:
    turn.spent(
        model=model,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cache_read_tokens=cache_read,
        cache_write_tokens=cache_write,
    )
    if not (input_tokens or output_tokens or turn._proxy_billed):
        _warn_of_no_usage(turn.model)


@functools.cache
def _warn_of_no_usage(model: str | None) -> None:
    logging.getLogger("agent_shim").warning(
        "%s reports no usage, so no token or dollar bound counts its calls. Turn on its usage reporting.",
        model or "the model",
    )
