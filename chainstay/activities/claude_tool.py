"""One tool call that Claude asked for. It is prepared by the node type that would make it as a step."""

from dataclasses import replace
from typing import Any

from temporalio import activity

from chainstay.activities import http, mcp_call, script, sub_flow
from chainstay.clients.claude.tools import original_arguments
from chainstay.connections.policy import Ask
from chainstay.connections.resolve import ResolvedConnection
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.engine.claude.conversation import Conversation, Offer
from chainstay.engine.claude.mcp_servers import McpServer, find_servers
from chainstay.engine.launches import checked_input
from chainstay.errors import ChainstayError
from chainstay.flow.connection import Connection
from chainstay.flow.model import Flow
from chainstay.flow.step import Step
from chainstay.nodes.agent import FlowTool, HttpTool, ScriptTool
from chainstay.nodes.base.claude_step import ToolCall
from chainstay.nodes.mcp_call import McpCall
from chainstay.protocol.batch import Batch, BatchResult
from chainstay.protocol.conversation import PLACE, Place

# What Claude wrote arrives through the scope, so it is never evaluated.
_MCP_CALL = McpCall(id="call", connection="", tool="{{ tool }}", arguments="{{ arguments }}")


class _ToolContext(CallContext):
    """What `mcp_call` sees. It has no `row`, or a null that Claude wrote would pass for an empty cell."""

    def __init__(self, outer: CallContext, server: McpServer, tool: str, arguments: Any) -> None:
        scope = {name: value for name, value in outer.scope.items() if name != "row"}
        super().__init__(outer._shared, outer._entry, scope | {"tool": tool, "arguments": arguments})
        self._outer = outer
        self._server = server

    async def connection(self, written: str | Connection, tool: str | None = None) -> ResolvedConnection:
        return await self._server.resolved(self._outer, tool)


@activity.defn(name=ToolCall.activity)
@translates_errors
async def claude_tool(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: ToolCall, context: CallContext) -> Call:
    place = Place(**context.scope[PLACE])
    conversation = Conversation(context, place.folder)
    (exchange,) = await conversation.exchanges(place.turn, place.turn + 1)
    asked = exchange.calls[place.call]
    offer = (await conversation.opening()).offers[asked["name"]]
    call = await prepare_asked(step, context, offer, asked)
    if asked["name"] not in exchange.doubted:
        return call

    def review() -> Ask:
        usual = (call.review and call.review()) or Ask("")
        doubt = f"An earlier call of {offer.name} may have taken effect, so this one could repeat it."
        return replace(usual, message=f"{doubt} {usual.message}".strip(), strict=True)

    return replace(call, review=review)


async def prepare_asked(step: ToolCall, context: CallContext, offer: Offer, asked: dict[str, Any]) -> Call:
    """`asked` is Claude's `tool_use` block."""
    arguments = original_arguments(offer.input_schema, asked["input"])
    if step.tool:
        return await _own(step.tool, context, offer, arguments)
    return await _of_server(step, context, offer, arguments)


async def _of_server(step: ToolCall, context: CallContext, offer: Offer, arguments: Any) -> Call:
    server = next((each for each in await find_servers(step.owner, context) if each.name == offer.source), None)
    if server is None:
        raise ChainstayError("blocked", f"The step no longer uses the server {offer.source!r}.")
    return await mcp_call.prepare(_MCP_CALL, _ToolContext(context, server, offer.name, arguments))


async def _own(tool: Step, context: CallContext, offer: Offer, arguments: Any) -> Call:
    signature = Flow.model_construct(name=tool.id, inputs=offer.input_schema.get("properties"), steps=[])
    given = checked_input(signature, arguments, has_rows=True)
    own = context.with_scope(context.scope | {"input": given})
    if isinstance(tool, HttpTool):
        return await http.prepare(tool, own)
    if isinstance(tool, ScriptTool):
        names = {name: f"{{{{ input[{name!r}] }}}}" for name in tool.inputs or () if name.isidentifier()}
        variables = names | {"input": "{{ input }}"} | tool.variables
        call = await script.prepare(tool.model_copy(update={"variables": variables}), own)
    else:
        assert isinstance(tool, FlowTool)
        passed = tool.input if "input" in tool.model_fields_set else "{{ input }}"
        call = await sub_flow.prepare(tool.model_copy(update={"input": passed}), own)
    return replace(call, request={"connection": tool.type, "tool": tool.id, "arguments": given}, audited=True)
