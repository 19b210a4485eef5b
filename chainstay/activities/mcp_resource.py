"""Reads an MCP resource."""

from typing import TYPE_CHECKING, Any

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.engine.read_call import read_call
from chainstay.exact_json import parsed_or_text
from chainstay.nodes.mcp_resource import McpResource
from chainstay.protocol.batch import Batch, BatchResult

if TYPE_CHECKING:
    from chainstay.clients.mcp.session import Session


@activity.defn(name=McpResource.activity)
@translates_errors
async def mcp_resource(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: McpResource, context: CallContext) -> Call:
    connection = await context.connection(step.connection)
    uri = await context.text(step.uri)

    async def read(session: "Session") -> dict[str, Any]:
        contents = (await session.read_resource(uri, resume=context.answer)).get("contents") or []
        one_text = len(contents) == 1 and "text" in contents[0]
        return {"result": parsed_or_text(contents[0]["text"]) if one_text else contents, "contents": contents}

    return read_call(context, connection, "resources/read", {"uri": uri}, read)
