"""The stand-in's MCP connector, which calls real MCP servers as Anthropic's would."""

import asyncio
from contextlib import asynccontextmanager

from tests.support.claude_rules import Rejected

REFUSED = "Authentication error while communicating with MCP server. Please check your authorization token."
UNREACHED = "Connection error while communicating with MCP server. The server may be unavailable or unresponsive."


class Connector:
    """One request's view of its `mcp_servers`. `routes` maps each public URL to the loopback URL behind it."""

    def __init__(self, body, routes):
        self.servers = {server["name"]: server for server in body.get("mcp_servers", [])}
        self.toolsets = {tool["mcp_server_name"]: tool for tool in body.get("tools", []) if "mcp_server_name" in tool}
        self.routes = routes
        self.listings = {name: self._run(name, self._list) for name in self.servers}

    def call(self, server, tool, arguments):
        """The `is_error` and `content` of an `mcp_tool_result`. A tool that the toolset hides is never called."""
        if tool not in [each["name"] for each in self.listings.get(server, [])]:
            return {"is_error": True, "content": [{"type": "text", "text": f"Tool {tool} is not available"}]}
        result = self._run(server, lambda client, _: client.call_tool(tool, arguments))
        content = [{"type": "text", "text": block.text} for block in result.content if block.type == "text"]
        return {"is_error": bool(result.is_error), "content": content}

    async def _list(self, client, name):
        toolset = self.toolsets[name]
        default = toolset.get("default_config", {}).get("enabled", True)
        tools, cursor = [], None
        while True:
            page = await client.list_tools(cursor=cursor)
            tools += [
                {"name": tool.name, "description": tool.description, "input_schema": tool.input_schema}
                for tool in page.tools
                if toolset.get("configs", {}).get(tool.name, {}).get("enabled", default)
            ]
            if not (cursor := page.next_cursor):
                return tools

    def _run(self, name, action):
        if self.servers[name]["url"] not in self.routes:
            raise Rejected(UNREACHED)
        statuses = []

        async def run():
            async with self._connect(self.servers[name], statuses) as client:
                return await action(client, name)

        try:
            return asyncio.run(run())
        except Exception as error:
            raise Rejected(REFUSED if 401 in statuses else UNREACHED) from error

    @asynccontextmanager
    async def _connect(self, server, statuses):
        import httpx2
        from mcp import Client
        from mcp.client.sse import sse_client
        from mcp.client.streamable_http import streamable_http_client

        async def note(response):
            statuses.append(response.status_code)

        url, token = self.routes[server["url"]], server.get("authorization_token")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        hooks = {"response": [note]}
        async with httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False, event_hooks=hooks) as http:
            if url.endswith("/sse"):
                transport = sse_client(url, headers)
            else:
                transport = streamable_http_client(url, http_client=http, keep_open_on_network_error=True)
            async with Client(transport, validate_tool_results=False) as client:
                yield client
