"""What callers hold: a server's tools, resources and prompts, over a connection that is replaced when it is lost."""

import asyncio
import time
from collections.abc import Callable

from mcp.shared.inbound import find_invalid_x_mcp_header, mcp_param_headers, x_mcp_header_map
from mcp_types import METHOD_NOT_FOUND
from pydantic_core import to_json

from chainstay import limits
from chainstay.clients.mcp.connection import Connection
from chainstay.clients.mcp.delivery import OnProgress
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.failures import ExpiredError, not_run, translate
from chainstay.clients.mcp.questions import Json, Resume
from chainstay.errors import ChainstayError, NotRunError

TOOLS_SECONDS = 5.0


class Session:
    def __init__(self, endpoint: Endpoint, connect: Callable[[], Connection], on_loss: Callable[[], None]) -> None:
        self.endpoint = endpoint
        self.stateless = False
        self.connection: Connection | None = None
        self._connect = connect
        self._on_loss = on_loss
        self._closed = False
        self._tools: dict[str, Json] = {}
        self._header_maps: dict[str, dict[tuple[str, ...], str]] = {}
        self._listing: asyncio.Task[None] | None = None
        self._listed: tuple[Connection, int] | None = None
        self._listed_at = 0.0

    async def open(self) -> Connection:
        connection = self.connection
        if connection is None or not connection.usable:
            if self._closed:
                raise NotRunError("connection", f"The session with {self.endpoint} has been closed.")
            if connection and connection.connected and not connection.stateless:
                self._on_loss()
            self.connection = None
            connection = self.connection = self._connect()
        if not connection.connected:
            await connection.ready()
        self.stateless = connection.stateless
        connection.touch()
        return connection

    def close(self) -> None:
        self._closed = True
        if self.connection:
            self.connection.close()

    async def tools(self, refresh: bool = False) -> dict[str, Json]:
        """Every tool by name, as the server wrote it. A tool that has not changed stays the same object."""
        connection = await self.open()
        fresh = self._listed == (connection, connection.tool_changes)
        if refresh or not fresh or time.monotonic() - self._listed_at > TOOLS_SECONDS:
            if self._listing is None or self._listing.done():
                self._listing = asyncio.create_task(self._list())
                self._listing.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.shield(self._listing)
        return self._tools

    async def call_tool(
        self,
        name: str,
        arguments: Json,
        *,
        meta: Json | None = None,
        on_progress: OnProgress | None = None,
        resume: Resume | None = None,
    ) -> Json:
        params: Json = {"name": name, "arguments": arguments}
        if meta:
            params["_meta"] = meta
        try:
            return await self._request("tools/call", params, on_progress, resume)
        except ChainstayError as error:
            if error.code in ("unknown_tool", "invalid_arguments"):
                self._listed = None
            raise

    async def read_resource(self, uri: str, *, resume: Resume | None = None) -> Json:
        return await self._request("resources/read", {"uri": uri}, resume=resume)

    async def get_prompt(self, name: str, arguments: Json, *, resume: Resume | None = None) -> Json:
        return await self._request("prompts/get", {"name": name, "arguments": arguments}, resume=resume)

    async def _request(
        self, method: str, params: Json, on_progress: OnProgress | None = None, resume: Resume | None = None
    ) -> Json:
        try:
            to_json(params)  # Inside the SDK, this failure would end the connection under every other call.
        except ValueError as error:
            raise ChainstayError("invalid_arguments", f"The arguments cannot be sent as JSON: {error}") from None

        async def send() -> Json:
            connection, headers = await self.open(), None
            if method == "tools/call" and connection.modern and self.endpoint.url:
                # Such a server may want some arguments repeated as headers, which only its listing tells.
                if self._listed is None or self._listed[0] is not connection:
                    await self.tools()
                    connection = await self.open()
                headers = mcp_param_headers(self._header_maps.get(params["name"], {}), params["arguments"])
            return await connection.request(method, params, headers, on_progress, resume)

        try:
            return await send()
        except ExpiredError:
            return await send()

    async def _list(self) -> None:
        connection = await self.open()
        changes = connection.tool_changes
        try:
            async with asyncio.timeout(self.endpoint.timeout):
                found = await self._pages()
        except ChainstayError as error:
            if (error.details or {}).get("rpc_code") != METHOD_NOT_FOUND:
                raise not_run(error) from None
            found = {}  # It has only resources or prompts.
        except TimeoutError as error:
            raise translate(self.endpoint, error, may_have_run=False) from None
        if found != self._tools:
            self._tools = {
                name: old if (old := self._tools.get(name)) == tool else tool for name, tool in found.items()
            }
            schemas = {name: tool.get("inputSchema") for name, tool in found.items()}
            self._header_maps = {
                name: x_mcp_header_map(schema)
                for name, schema in schemas.items()
                if not find_invalid_x_mcp_header(schema)
            }
        self._listed, self._listed_at = (connection, changes), time.monotonic()

    async def _pages(self) -> dict[str, Json]:
        found: dict[str, Json] = {}
        params: Json = {}
        for _ in range(limits.TOOL_PAGES):
            page = await self._request("tools/list", params)
            tools = page.get("tools") or []
            if not isinstance(tools, list):
                raise ChainstayError(
                    "connection", f"{self.endpoint} sent a tool list that is no list. Check the server."
                )
            found |= {tool["name"]: tool for tool in tools if isinstance(tool, dict) and "name" in tool}
            cursor = page.get("nextCursor")
            if not cursor or cursor == params.get("cursor"):
                return found
            params = {"cursor": cursor}
        raise ChainstayError("too_large", f"The tool list of {self.endpoint} goes on past {limits.TOOL_PAGES} pages.")
