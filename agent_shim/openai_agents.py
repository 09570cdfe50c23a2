# mypy: disable-error-code="import-not-found, misc, unused-ignore"
"""OpenAI Agents.

agent_shim.openai_agents.install()

Hooks see every call but cannot refuse one, so function tools also get an input guardrail. The hooks are added by the
default runner: an agent used as a tool does not inherit its caller's, and no hook hears of a run that fails.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from agents import FunctionTool, RunHooks, ToolGuardrailFunctionOutput, ToolInputGuardrail, default_tool_error_function
from agents.models import get_default_model
from agents.run import AgentRunner, set_default_agent_runner

from agent_shim import Refused, Step, Turn
from agent_shim._tools import record_usage
from agent_shim._turns import find_current

# Hooks are not given the arguments of these tools, so they are asked for when the model's answer shows them.
_BUILT_IN = {
    "shell_call": "ShellTool",
    "local_shell_call": "LocalShellTool",
    "apply_patch_call": "ApplyPatchTool",
    "computer_call": "ComputerTool",
}

_current: ContextVar[_Hooks | None] = ContextVar("agent_shim.hooks", default=None)


def install(*, wait: float = 0) -> None:
    """Makes each tool call an action and each model call a turn, in every `Runner` call of this process.

    wait: seconds that a tool call waits for a person's approval, before the model is told that it is pending.
    """
    set_default_agent_runner(_Runner(wait))


class _Runner(AgentRunner):
    def __init__(self, wait: float) -> None:
        super().__init__()
        self.wait = wait

    async def run(self, *args: Any, **options: Any) -> Any:
        with self._hooked(options) as hooks:
            try:
                return await super().run(*args, **options)
            finally:
                hooks.close()

    def run_streamed(self, *args: Any, **options: Any) -> Any:
        with self._hooked(options) as hooks:
            result = super().run_streamed(*args, **options)
        if result.run_loop_task:
            result.run_loop_task.add_done_callback(lambda _: hooks.close())
        return result

    @contextlib.contextmanager
    def _hooked(self, options: dict[str, Any]) -> Iterator[_Hooks]:
        config = options.get("run_config")
        model = config.get("model") if isinstance(config, dict) else getattr(config, "model", None)
        hooks = options["hooks"] = _Hooks(options.get("hooks") or RunHooks(), model, self.wait)
        own, turn = _current.set(hooks), find_current.set(lambda: hooks.turn)
        try:
            yield hooks
        finally:
            _current.reset(own)
            find_current.reset(turn)


class _Hooks(RunHooks[Any]):
    """One run's open steps. `theirs` are the caller's own hooks, which hear everything as before."""

    def __init__(self, theirs: RunHooks[Any], model: object, wait: float) -> None:
        self.theirs, self.model, self.wait = theirs, model, wait
        self.turn: Turn | None = None
        self.steps: dict[str, list[Step]] = {}  # By call id, or for a built-in tool by its class.
        self.on_agent_end, self.on_handoff = theirs.on_agent_end, theirs.on_handoff  # type: ignore[method-assign]

    async def on_agent_start(self, context: Any, agent: Any) -> None:
        await self.theirs.on_agent_start(context, agent)
        for holder in (*(tool for tool in agent.tools if isinstance(tool, FunctionTool)), *agent.mcp_servers):
            guardrails = getattr(holder, "tool_input_guardrails", None) or []
            if _GUARDRAIL not in guardrails:
                holder.tool_input_guardrails = [*guardrails, _GUARDRAIL]

    async def on_llm_start(self, context: Any, agent: Any, *request: Any) -> None:
        await self.theirs.on_llm_start(context, agent, *request)
        self.close()
        model = self.model or agent.model or get_default_model()
        self.turn = await Turn(str(getattr(model, "model", model if isinstance(model, str) else ""))).__aenter__()

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        turn, self.turn = self.turn, None
        if turn:
            usage, cache = response.usage, response.usage.input_tokens_details
            written = getattr(cache, "cache_write_tokens", 0) or 0
            record_usage(turn, usage.input_tokens, usage.output_tokens, cache.cached_tokens or 0, written)
            await turn.done_async()
        await self.theirs.on_llm_end(context, agent, response)
        for item in response.output:
            if place := _BUILT_IN.get(getattr(item, "type", "")):
                args = item.model_dump(exclude={"id", "call_id", "status", "type"}, exclude_none=True)
                await self.ask(place, item.type.removesuffix("_call"), args, item.call_id)

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        await self.theirs.on_tool_start(context, agent, tool)
        if not self.steps.get(place := _place(context, tool)):  # No guardrail saw it, so a refusal ends the run.
            await self.ask(place, tool.name, _arguments(context), getattr(context, "tool_call_id", None))

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> None:
        if steps := self.steps.get(_place(context, tool)):
            has_failed = isinstance(result, str) and result == default_tool_error_function(context, Exception())
            await steps.pop(0).done_async(result, error=has_failed)
        await self.theirs.on_tool_end(context, agent, tool, result)

    async def ask(self, place: str, kind: str, args: object, call: str | None) -> None:
        step = await Step(kind, args, call=call, wait=self.wait).__aenter__()
        self.steps.setdefault(place, []).append(step)

    def close(self) -> None:
        """Ends what no hook has ended, which would otherwise look hung."""
        unfinished = [step for steps in self.steps.values() for step in steps]
        turn, self.turn, self.steps = self.turn, None, {}
        for step in unfinished:
            step.done()
        if turn:
            turn.__exit__(None, RuntimeError("the model call did not finish"), None)


def _place(context: Any, tool: Any) -> str:
    built_in = (kind.__name__ for kind in type(tool).__mro__ if kind.__name__ in _BUILT_IN.values())
    return next(built_in, None) or str(getattr(context, "tool_call_id", tool.name))


def _arguments(context: Any) -> object:
    text = getattr(context, "tool_arguments", None)
    try:
        return text and json.loads(text)
    except ValueError:
        return text


async def _ask_first(data: Any) -> ToolGuardrailFunctionOutput:
    hooks, context = _current.get(), data.context
    try:
        if hooks and not hooks.steps.get(context.tool_call_id):
            await hooks.ask(context.tool_call_id, context.tool_name, _arguments(context), context.tool_call_id)
    except Refused as refusal:
        return ToolGuardrailFunctionOutput.reject_content(refusal.reason)
    return ToolGuardrailFunctionOutput.allow()


_GUARDRAIL: ToolInputGuardrail[Any] = ToolInputGuardrail(_ask_first, name="killcord")
