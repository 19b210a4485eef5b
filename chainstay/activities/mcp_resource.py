"""Reads an MCP resource."""

from typing import Any

from chainstay.clients.mcp.session import Session
from chainstay.engine.call import Call, CallContext
from chainstay.engine.read_call import read_call
from chainstay.exact_json import parsed_or_text
from chainstay.nodes.mcp_resource import McpResource


async def prepare(step: McpResource, context: CallContext) -> Call:
    link = await context.link(step.connection)
    uri = await context.text(step.uri)

    async def read(session: Session) -> dict[str, Any]:
        contents = (await session.read_resource(uri, resume=context.answer)).get("contents") or []
        one_text = len(contents) == 1 and "text" in contents[0]
        return {"result": parsed_or_text(contents[0]["text"]) if one_text else contents, "contents": contents}

    return read_call(context, link, "resources/read", {"uri": uri}, read)
