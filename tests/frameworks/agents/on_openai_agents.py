import asyncio

from agents import Agent, OpenAIResponsesModel, RunHooks, Runner, ShellTool, function_tool
from openai import AsyncOpenAI
from tools import MODEL, lookup, main, publish

from agent_shim.openai_agents import install

install()


class Own(RunHooks):
    async def on_agent_end(self, context, agent, output):
        self.output = output


def converse(prompt, base_url, mode):
    model = OpenAIResponsesModel(MODEL, AsyncOpenAI(base_url=base_url))
    agent = Agent("worker", model=model, tools=[function_tool(lookup), function_tool(publish)])
    if mode == "nested":
        agent = Agent("boss", model=model, tools=[agent.as_tool("delegate", "Hands the task on.")])
    if mode == "shell":
        agent.tools = [ShellTool(executor=lambda request: str(lookup(request.data.action.commands[0])))]
    if mode != "stream":
        Runner.run_sync(agent, prompt, hooks=(own := Own()), max_turns=100)
        return own.output

    async def stream():
        result = Runner.run_streamed(agent, prompt, max_turns=100)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.run(stream())


main(converse)
