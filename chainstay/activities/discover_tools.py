"""Lists a connection's tools."""

from typing import Any

from chainstay.activities import gate
from chainstay.activities.call import Call, CallContext
from chainstay.activities.reading import read_call
from chainstay.clients.mcp.session import Session
from chainstay.flow.data import as_text, is_list
from chainstay.nodes.discover_tools import DiscoverTools


async def prepare(step: DiscoverTools, context: CallContext) -> Call:
    link = await context.link(step.connection)
    wanted = await context.render(step.filter) or ["*"]
    patterns = [as_text(each) for each in (wanted if is_list(wanted) else [wanted])]

    async def read(session: Session) -> dict[str, Any]:
        tools = await session.tools(refresh=True)
        names = [name for name in tools if gate.is_allowed(link.spec, name) and gate.matches(name, patterns)]
        return {"tools": [tools[name] for name in names]}

    return read_call(context, link, "tools/list", {"filter": patterns}, read)
