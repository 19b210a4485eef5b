"""Lists a connection's tools."""

from typing import TYPE_CHECKING, Any

from temporalio import activity

from chainstay.connections import policy
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.engine.read_call import read_call
from chainstay.json_values import as_text, is_list
from chainstay.nodes.discover_tools import DiscoverTools
from chainstay.protocol.batch import Batch, BatchResult

if TYPE_CHECKING:
    from chainstay.clients.mcp.session import Session


@activity.defn(name="discover_tools")
@translates_errors
async def discover_tools(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: DiscoverTools, context: CallContext) -> Call:
    connection = await context.connection(step.connection)
    wanted = await context.render(step.filter) or ["*"]
    patterns = [as_text(each) for each in (wanted if is_list(wanted) else [wanted])]

    async def read(session: "Session") -> dict[str, Any]:
        tools = await session.tools(refresh=True)
        names = [name for name in tools if policy.is_allowed(connection.spec, name) and policy.matches(name, patterns)]
        return {"tools": [tools[name] for name in names]}

    return read_call(context, connection, "tools/list", {"filter": patterns}, read)
