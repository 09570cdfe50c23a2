import asyncio

from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from tools import MODEL, lookup, main, publish

from agent_shim.pydantic_ai import Killcord


class Forgiving(AbstractCapability):
    async def wrap_tool_execute(self, ctx, *, args, handler, **_):
        try:
            return await handler(args)
        except Exception as error:
            return f"failed: {error}"


def converse(prompt, base_url, mode):
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=base_url))
    model = FallbackModel(model, model) if mode == "fallback" else model
    agent = Agent(model, tools=[lookup, publish], capabilities=[Killcord(), Forgiving()])

    async def stream():
        async with agent.run_stream(prompt) as result:
            return await result.get_output()

    return asyncio.run(stream()) if mode == "stream" else asyncio.run(agent.run(prompt)).output


main(converse)
