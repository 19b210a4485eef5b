"""The MCP server around the tools."""

import asyncio
from collections import deque
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import anyio
import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.models import InitializationOptions
from mcp.server.session import ServerSession
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp.shared.exceptions import MCPError
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS

from chainstay.errors import ChainstayError
from chainstay.json_values import dumps
from chainstay.secrets.wait_links import without_links
from chainstay.serving.tools import CANCEL, FlowTools

Context = ServerRequestContext[Any, Any]
_WATCH_SECONDS = 1.0


class FlowServer(Server[Any]):
    def __init__(self, tools: FlowTools) -> None:
        self._tools = tools
        self._bus = InMemorySubscriptionBus()
        self._listed: deque[ServerSession] = deque(maxlen=1000)
        """The handshake-era clients that have listed the tools since they last changed."""
        super().__init__(
            "chainstay",
            version=version("chainstay"),
            on_list_tools=self._list,
            on_call_tool=self._call,
            on_subscriptions_listen=ListenHandler(self._bus),
            get_tool_input_schema=lambda name: None,  # Or each call would list the tools, and ask every server.
        )

    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        return super().create_initialization_options(NotificationOptions(tools_changed=True))

    async def announce_changes(self) -> None:
        known = await self._tools.flows()
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if (flows := await self._tools.flows()) != known:
                known = flows
                await self._bus.publish(ToolsListChanged())
                for _ in range(len(self._listed)):
                    with suppress(MCPError, anyio.ClosedResourceError, anyio.BrokenResourceError):  # It has left.
                        await self._listed.popleft().send_tool_list_changed()

    async def _list(self, context: Context, _: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        if context.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS:
            self._listed.append(context.session)
        return types.ListToolsResult.model_validate({"tools": await self._tools.listing()})

    async def _call(self, _: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            report = await self._tools.call(params.name, params.arguments or {})
        except ChainstayError as error:
            report = {"error": {"code": error.code, "message": error.message}}
        report = without_links(report)  # A flow may have read one, from the channel that it was sent to.
        return types.CallToolResult(
            content=[types.TextContent(text=dumps(report).decode())],
            structured_content=report,
            is_error="error" in report and not (params.name == CANCEL and "id" in report),
        )
