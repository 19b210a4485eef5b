"""Gets an MCP server's prompt."""

from typing import Any

from chainstay.clients.mcp.session import Session
from chainstay.engine.call import Call, CallContext
from chainstay.engine.read_call import read_call
from chainstay.json_values import as_text
from chainstay.nodes.mcp_prompt import McpPrompt


async def prepare(step: McpPrompt, context: CallContext) -> Call:
    link = await context.link(step.connection)
    name = await context.text(step.prompt)
    rendered = await context.render(step.arguments)
    arguments = {key: as_text(value) for key, value in rendered.items() if value is not None}

    async def read(session: Session) -> dict[str, Any]:
        reply = await session.get_prompt(name, arguments, resume=context.answer)
        messages = reply.get("messages") or []
        text = "\n\n".join(each["content"]["text"] for each in messages if each["content"].get("type") == "text")
        return {"result": {"description": reply.get("description"), "messages": messages}, "text": text}

    return read_call(context, link, "prompts/get", {"name": name, "arguments": arguments}, read)
