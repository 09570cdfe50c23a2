import asyncio

from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware, ToolRetryMiddleware
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from tools import MODEL, lookup, main, publish

from agent_shim.langchain import Killcord, tool_node


def converse(prompt, base_url, mode):
    model, asked = ChatOpenAI(model=MODEL, base_url=base_url, stream_usage=True), {"messages": [("user", prompt)]}
    if mode == "graph":
        graph = StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": model.invoke(state["messages"])})
        graph.add_node("tools", tool_node([lookup, publish], handle_tool_errors=True))
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        return graph.compile().invoke(asked)["messages"][-1].text
    retries = [ToolRetryMiddleware(max_retries=0), ModelRetryMiddleware(max_retries=1, initial_delay=0)]
    agent = create_agent(model, [lookup, publish], middleware=[*retries, Killcord()])
    if mode == "whole":
        return agent.invoke(asked)["messages"][-1].text

    async def stream():
        events = [event async for event in agent.astream(asked, stream_mode=["messages", "values"])]
        return events[-1][1]["messages"][-1].text

    return loop.run_until_complete(stream())


loop = asyncio.new_event_loop()
main(converse)
