# mypy: disable-error-code="import-not-found, misc, unused-ignore"
"""pydantic-ai.

Agent(model, capabilities=[Killcord()])
"""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, SkipToolExecution, ToolFailed
from pydantic_ai.models import Model
from pydantic_ai.models.wrapper import WrapperModel

from agent_shim import Refused, Turn
from agent_shim._tools import ToolStep, record_usage


class _ToolStep(ToolStep):
    pauses = (ApprovalRequired, CallDeferred, SkipToolExecution)


@dataclass
class Killcord(AbstractCapability[Any]):
    """Makes each tool call an action and each model call a turn.

    wait: seconds that a tool call waits for a person's approval, before the model is told that it is pending.
    """

    wait: float = 0

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")  # To see every retry, and arguments as the tool gets them.

    def get_wrapper_model(self, model: Model) -> Model:
        return _Metered(model)

    async def wrap_tool_execute(self, ctx: Any, *, call: Any, tool_def: Any, args: Any, handler: Any) -> Any:
        step = _ToolStep(call.tool_name, args, call=call.tool_call_id, wait=self.wait)
        try:
            async with step:
                step.result = await handler(args)
        except Refused as refusal:
            raise ToolFailed(refusal.reason) from refusal
        return step.result


class _Metered(WrapperModel):
    async def request(self, *args: Any, **options: Any) -> Any:
        async with Turn(self.model_name) as turn:
            response = await super().request(*args, **options)
            _bill(turn, response)
            return response

    @contextlib.asynccontextmanager
    async def request_stream(self, *args: Any, **options: Any) -> AsyncIterator[Any]:
        async with Turn(self.model_name) as turn, super().request_stream(*args, **options) as stream:
            try:
                yield stream
            finally:
                _bill(turn, stream.get())


def _bill(turn: Turn, response: Any) -> None:
    usage, model = response.usage, response.model_name
    record_usage(
        turn, usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens, model
    )
