"""Lists a connection's tools."""

from typing import Any

from chainstay.clients.mcp.session import Session
from chainstay.connections import policy
from chainstay.engine.call import Call, CallContext
from chainstay.engine.read_call import read_call
from chainstay.json_values import as_text, is_list
from chainstay.nodes.discover_tools import DiscoverTools


async def prepare(step: DiscoverTools, context: CallContext) -> Call:
    link = await context.link(step.connection)
    wanted = await context.render(step.filter) or ["*"]
    patterns = [as_text(each) for each in (wanted if is_list(wanted) else [wanted])]

    async def read(session: Session) -> dict[str, Any]:
        tools = await session.tools(refresh=True)
        names = [name for name in tools if policy.is_allowed(link.spec, name) and policy.matches(name, patterns)]
        return {"tools": [tools[name] for name in names]}

    return read_call(context, link, "tools/list", {"filter": patterns}, read)
