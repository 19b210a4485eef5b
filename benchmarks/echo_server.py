"""A stateless MCP server on the loopback port in PORT. It answers after the seconds in its argument."""

import asyncio
import json
import os
import sys
from functools import cache

import uvicorn
from mcp.server import MCPServer
from mcp.types import ToolAnnotations
from starlette.responses import JSONResponse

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


@server.tool()
async def write_all(messages: list[str]) -> list[str]:
    return messages


@server.resource("echo://{message}")
async def resource(message: str) -> str:
    return message


@server.prompt()
async def prompt(message: str) -> str:
    return message


@server.custom_route("/plain/{message}", ["GET", "POST"])
async def plain(request):
    return JSONResponse(request.path_params)


def delayed(app, seconds):
    async def answer(scope, receive, send):
        await asyncio.sleep(seconds)
        await app(scope, receive, send)

    return answer if seconds else app


@server.tool(annotations=ToolAnnotations(read_only_hint=True), structured_output=False)
async def many(count: int) -> str:
    return _objects(count)


@cache
def _objects(count):
    return json.dumps({"items": [{"id": at, "name": f"item {at}", "tags": ["a"]} for at in range(count)]})


if __name__ == "__main__":
    app = delayed(server.streamable_http_app(), float(sys.argv[1]))
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ["PORT"]), log_level="error")
