"""A stdio MCP server on the official SDK. Each call that reaches a tool leaves a line in ./ran."""

import anyio
from mcp.server.mcpserver import MCPServer

server = MCPServer("mail")


def note(text):
    with open("ran", "a") as ran:
        ran.write(text + "\n")


@server.tool()
async def send(to: str, pause: float = 0) -> str:
    note(f"send {to}")
    await anyio.sleep(pause)
    return f"sent to {to}"


@server.tool()
def search(query: str) -> str:
    note(f"search {query}")
    return f"found {query}"


@server.resource("mail://motd")
def motd() -> str:
    return "hello"


server.run()
