"""Gets an MCP server's prompt."""

from typing import TYPE_CHECKING, Any

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.engine.read_call import read_call
from chainstay.flow.blocks import readable
from chainstay.json_values import as_text
from chainstay.nodes.mcp_prompt import McpPrompt
from chainstay.protocol.batch import Batch, BatchResult

if TYPE_CHECKING:
    from chainstay.clients.mcp.session import Session


@activity.defn(name=McpPrompt.activity)
@translates_errors
async def mcp_prompt(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: McpPrompt, context: CallContext) -> Call:
    connection = await context.connection(step.connection)
    name = await context.text(step.prompt)
    rendered = await context.render(step.arguments)
    arguments = {key: as_text(value) for key, value in rendered.items() if value is not None}

    async def read(session: "Session") -> dict[str, Any]:
        reply = await session.get_prompt(name, arguments, resume=context.answer)
        messages = reply.get("messages") or []
        text = "\n\n".join(readable([each["content"] for each in messages]))
        return {"result": {"description": reply.get("description"), "messages": messages}, "text": text}

    return read_call(context, connection, "prompts/get", {"name": name, "arguments": arguments}, read)
