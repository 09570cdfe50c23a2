import asyncio
import os
import sys

from agents import Agent, OpenAIResponsesModel, RunHooks, Runner, ShellTool, function_tool
from agents.mcp import MCPServerStdio
from openai import AsyncOpenAI
from tools import MODEL, lookup, main, publish

from agent_shim.openai_agents import install

install()


class Own(RunHooks):
    async def on_agent_end(self, context, agent, output):
        self.output = output


async def with_mcp(model, prompt):
    source = "import mcp.server, tools; s = mcp.server.MCPServer('s'); s.tool()(tools.publish); s.run()"
    params = {"command": sys.executable, "args": ["-B", "-c", source], "env": {"PYTHONPATH": os.pathsep.join(sys.path)}}
    async with MCPServerStdio(params, client_session_timeout_seconds=20) as server:
        return (await Runner.run(Agent("worker", model=model, mcp_servers=[server]), prompt)).final_output


def converse(prompt, base_url, mode):
    model = OpenAIResponsesModel(MODEL, AsyncOpenAI(base_url=base_url))
    agent = Agent("worker", model=model, tools=[function_tool(lookup), function_tool(publish)])
    if mode == "nested":
        agent = Agent("boss", model=model, tools=[agent.as_tool("delegate", "Hands the task on.")])
    if mode == "handoff":
        agent = Agent("boss", model=model, handoffs=[agent])
    if mode == "mcp":
        return asyncio.run(with_mcp(model, prompt))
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
