"""A request to an MCP server that only reads."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from chainstay.connections.resolve import ResolvedConnection
from chainstay.engine.call import Call, CallContext

if TYPE_CHECKING:
    from chainstay.clients.mcp.session import Session


def read_call(
    context: CallContext,
    connection: ResolvedConnection,
    method: str,
    arguments: dict[str, Any],
    read: Callable[["Session"], Awaitable[Any]],
) -> Call:
    async def send() -> Any:
        return await read(await context.session(connection))

    request = {"connection": connection.name, "tool": method, "arguments": arguments}
    return Call(send, request, write=False, timeout=connection.spec.timeout, connection=connection)
