"""The MCP servers that a Claude step names, in `connections` or in `servers`."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from chainstay.connections import policy, resolve
from chainstay.connections.resolve import ResolvedConnection
from chainstay.engine.call import CallContext
from chainstay.errors import ChainstayError
from chainstay.flow.connection import Connection
from chainstay.json_values import as_text, dumps, is_list, loads
from chainstay.nodes.base.claude_step import ClaudeStep, check_distinct
from chainstay.nodes.mcp_message import NO_SERVERS, McpMessage, Server, parse_servers
from chainstay.templates.render import literal, uses_data

_SERVERS = TypeAdapter(list[Server])


@dataclass(frozen=True)
class McpServer:
    """One server that a Claude step may use, before it is resolved."""

    name: str
    """No other server of the step has it."""
    written: str | Connection
    tools: list[str]
    """What the step narrows it to; empty means all."""
    enabled: bool = True
    listed: bool = False
    """It is one of `servers`."""

    async def resolved(self, context: CallContext, tool: str | None = None) -> ResolvedConnection:
        if not self.listed or isinstance(self.written, str):
            return await context.connection(self.written, tool)
        # Made for this call alone, so it must stay out of the batch's cache of connections.
        connection = await context.compute(lambda spec, scope: resolve.resolve(self.name, spec, scope), self.written)
        if tool is not None:
            policy.check_allowed(connection, tool)
        await context.check_pause(connection, write=False)
        return connection

    def allows(self, connection: ResolvedConnection, tool: str) -> bool:
        return policy.is_allowed(connection.spec, tool) and (not self.tools or policy.matches(tool, self.tools))


async def find_servers(step: ClaudeStep, context: CallContext) -> list[McpServer]:
    found = await _connections(step, context)
    if isinstance(step, McpMessage):
        found = found or await _servers(step.servers, context)
        if not found:
            raise ChainstayError("invalid_input", f"{NO_SERVERS[0].upper()}{NO_SERVERS[1:]}.")
    names = [server.name for server in found]
    return [
        replace(server, name=f"{server.name}-{index + 1}") if server.name in names[:index] else server
        for index, server in enumerate(found)
    ]


async def _connections(step: ClaudeStep, context: CallContext) -> list[McpServer]:
    found = []
    for use in step.uses():
        if isinstance(use.connection, Connection):
            found.append(McpServer(use.connection.inline_name, use.connection, use.tools))
            continue
        given = await context.render(use.connection)
        for name in given if is_list(given) else [given]:
            if not isinstance(name, str):
                raise ChainstayError("invalid_input", "Data cannot define a connection. Give the name of one.")
            found.append(McpServer(name, literal(name), use.tools))
    return found


async def _servers(written: list[Server] | str, context: CallContext) -> list[McpServer]:
    if isinstance(written, list):
        return [await _listed(server, context, authored=True) for server in written]
    servers = []
    for listed in _read_servers(await context.render(written)):
        context.secrets.keep(listed.authorization_token or "")
        inert = Server.model_validate(_inert(listed.model_dump()))
        servers.append(await _listed(inert, context, authored=not uses_data(written)))
    return servers


async def _listed(server: Server, context: CallContext, *, authored: bool) -> McpServer:
    written = server.tool_configuration.allowed_tools
    tools = [
        as_text(each) for value in await context.render(written) for each in (value if is_list(value) else [value])
    ]
    # A tool that the author listed by name is approved by that, as it is on the connector.
    named = authored and written and not any("*" in tool or uses_data(tool) for tool in written)
    name = await context.text(server.name)
    try:
        spec = Connection(
            url=server.url,
            token=server.authorization_token,
            tools=tools,
            read_only=server.read_only,
            writes="allow" if named else "ask",
        )
    except ValidationError:
        raise ChainstayError("invalid_input", f"The `url` of the MCP server {name!r} is not an http(s) URL.") from None
    return McpServer(name, spec, [], enabled=server.tool_configuration.enabled, listed=True)


def _read_servers(given: Any) -> list[Server]:
    try:
        value = parse_servers(given.strip() or "[]") if isinstance(given, str) else loads(dumps(given))
        servers = _SERVERS.validate_python([] if value is None else value)
        check_distinct([server.name for server in servers], "servers")
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, ("servers", *first["loc"])))
        message = f"`{where}`: {first['msg']}. `servers` is a list of objects, each with a `url` and a `name`."
        raise ChainstayError("invalid_input", message) from None
    except ValueError as error:
        raise ChainstayError("invalid_input", f"`servers`: {error}.") from None
    return servers


def _inert(value: Any) -> Any:
    """Data, written so that rendering gives it back: a `${NAME}` in it reads nothing of the worker's."""
    if isinstance(value, dict):
        return {key: _inert(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_inert(item) for item in value]
    return literal(value) if isinstance(value, str) else value
