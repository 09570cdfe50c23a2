# mypy: disable-error-code="import-not-found, misc, unused-ignore"
"""LangChain and LangGraph.

create_agent(model, tools, middleware=[Killcord()])
graph.add_node("tools", tool_node(tools))
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain_core.messages import ToolMessage
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode

from agent_shim import Refused, Step, Turn
from agent_shim._tools import ToolStep, record_usage


class _ToolStep(ToolStep):
    pauses = (GraphBubbleUp,)


class Killcord(AgentMiddleware):
    """Makes each tool call an action and each model call a turn. List it last, and it sees every retry too.

    wait: seconds that a tool call waits for a person's approval, before the model is told that it is pending.
    """

    def __init__(self, *, wait: float = 0) -> None:
        super().__init__()
        self.wait = wait

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        step = self._step(request)
        try:
            with step:
                return _noted(step, handler(request))
        except Refused as refusal:
            return _told(request, refusal)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        step = self._step(request)
        try:
            async with step:
                return _noted(step, await handler(request))
        except Refused as refusal:
            return _told(request, refusal)

    def wrap_model_call(self, request: ModelRequest, handler: Callable[[ModelRequest], ModelResponse]) -> Any:
        with _turn(request) as turn:
            return _billed(turn, handler(request))

    async def awrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> Any:
        async with _turn(request) as turn:
            return _billed(turn, await handler(request))

    def _step(self, request: ToolCallRequest) -> Step:
        call = request.tool_call
        return _ToolStep(call["name"], call["args"], call=call["id"], wait=self.wait)


def tool_node(tools: Sequence[Any], *, wait: float = 0, **options: Any) -> ToolNode:
    """A ToolNode whose calls are actions, for a graph of your own."""
    guard = Killcord(wait=wait)
    return ToolNode(tools, wrap_tool_call=guard.wrap_tool_call, awrap_tool_call=guard.awrap_tool_call, **options)


def _noted(step: Step, answer: Any) -> Any:
    if isinstance(answer, ToolMessage):
        step.result, step.error = answer.content, answer.status == "error"
    else:
        step.result = getattr(answer, "update", answer)
    return answer


def _told(request: ToolCallRequest, refusal: Refused) -> ToolMessage:
    call = request.tool_call
    return ToolMessage(refusal.reason, tool_call_id=call["id"], name=call["name"], status="error")


def _turn(request: ModelRequest) -> Turn:
    names = (getattr(request.model, field, None) for field in ("model_name", "model", "model_id"))
    return Turn(next((name for name in names if isinstance(name, str)), type(request.model).__name__))


def _billed(turn: Turn, response: ModelResponse) -> ModelResponse:
    usage: Any = next(filter(None, (getattr(message, "usage_metadata", None) for message in response.result)), {})
    cache = usage.get("input_token_details") or {}
    # ChatAnthropic zeroes `cache_creation` when it can split the writes by lifetime.
    written = cache.get("cache_creation") or sum(cache.get(f"ephemeral_{it}_input_tokens") or 0 for it in ("5m", "1h"))
    read = cache.get("cache_read") or 0
    record_usage(turn, usage.get("input_tokens", 0), usage.get("output_tokens", 0), read, written)
    return response
