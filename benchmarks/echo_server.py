"""A stateless MCP server whose tools answer at once, on the loopback port in PORT."""

import os

import uvicorn
from mcp.server import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("echo", log_level="ERROR")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def echo(message: str) -> str:
    return message


@server.tool()
async def write(message: str) -> str:
    return message


@server.tool(annotations=ToolAnnotations(read_only_hint=True), structured_output=False)
async def big(size: int) -> str:
    return "x" * size


if __name__ == "__main__":
    uvicorn.run(server.streamable_http_app(), host="127.0.0.1", port=int(os.environ["PORT"]), log_level="error")
