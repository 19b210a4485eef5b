"""A request to an MCP server that only reads."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from chainstay.engine.call import Call, CallContext, ResolvedConnection

if TYPE_CHECKING:
    from chainstay.clients.mcp.session import Session


def read_call(
    context: CallContext,
    link: ResolvedConnection,
    method: str,
    arguments: dict[str, Any],
    read: Callable[["Session"], Awaitable[Any]],
) -> Call:
    async def send() -> Any:
        return await read(await context.work.runtime.sessions.for_call(link, context.work.batch, write=False))

    request = {"connection": link.name, "tool": method, "arguments": arguments}
    return Call(send, request, write=False, timeout=link.spec.timeout, link=link)
