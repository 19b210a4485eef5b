"""A made-up shop for the README's screenshot, on the loopback port in PORT."""

import asyncio
import os

import uvicorn
from mcp.server import MCPServer
from mcp.types import CallToolResult, TextContent, ToolAnnotations

server = MCPServer("shop", log_level="CRITICAL")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def get_order(order: int):
    await asyncio.sleep(0.04)
    if order % 97 == 0:
        return CallToolResult(content=[TextContent(type="text", text="There is no such order")], is_error=True)
    return {"paid_by": ("card", "transfer", "card", "wallet")[order % 4]}


@server.tool()
async def refund(order: int, amount: float) -> dict[str, str]:
    await asyncio.sleep(0.12)
    return {"refund": f"re_{order * 7919 % 100_000:05}"}


if __name__ == "__main__":
    uvicorn.run(server.streamable_http_app(), host="127.0.0.1", port=int(os.environ["PORT"]), log_level="error")
