"""Calls one MCP tool."""

from typing import TYPE_CHECKING, Any

from cachetools import LRUCache
from temporalio import activity

from chainstay.binary import with_base64
from chainstay.clients.memory import compute
from chainstay.connections import policy
from chainstay.connections.resolve import ResolvedConnection
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.errors import ChainstayError, suggest
from chainstay.flow import blocks
from chainstay.json_schema.schema import Schema
from chainstay.json_values import as_text, is_list, kind_of, without_tables
from chainstay.nodes.mcp_call import McpCall
from chainstay.protocol.batch import Batch, BatchResult
from chainstay.templates.render import Scope, render, uses_data

if TYPE_CHECKING:
    from chainstay.clients.mcp.session import Session

_schemas: LRUCache[int, tuple[policy.Tool, Schema]] = LRUCache(5000)
"""Compiled, by the identity of the tool's listing. Each entry holds the listing, so that no other gets its id."""


@activity.defn(name="mcp_call")
@translates_errors
async def mcp_call(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: McpCall, context: CallContext) -> Call:
    call = await _prepare_tool(step, context, follows_tasks=not step.rows_per_call)
    if step.confirm and call.write:
        look = step.model_copy(update={"tool": step.confirm.tool, "arguments": step.confirm.arguments})
        if step.rows_per_call:  # `confirm` looks for one row at a time.
            context = context.with_scope(context.scope | {"row": context.scope["chunk"][0]})
        call.confirm = await _prepare_tool(look, context, follows_tasks=False)
        if call.confirm.write:
            raise ChainstayError(
                "blocked",
                f"`confirm` may only read, and {call.confirm.request['tool']} is not marked read-only. If it is, list "
                "it under the connection's `read_only`.",
            )
    return call


async def _prepare_tool(step: McpCall, context: CallContext, *, follows_tasks: bool = True) -> Call:
    name = await context.text(step.tool)
    connection = await context.connection(step.connection, name)
    rendered = await context.compute(_render_arguments, step.arguments)
    session = await context.session(connection)
    tools = await session.tools(refresh=context.is_among_many and context.may_relist(first=True))
    try:
        tool, arguments, left_out = await _fit(step, context, connection, tools, name, rendered)
    except ChainstayError as error:
        # The listing may be older than the tool.
        if error.code not in ("unknown_tool", "invalid_arguments") or not context.may_relist():
            raise
        tools = await session.tools(refresh=True)
        tool, arguments, left_out = await _fit(step, context, connection, tools, name, rendered)
    write = not policy.is_read_only(connection.spec, tool)
    repeatable = write and policy.is_idempotent(connection.spec, tool)
    # `confirm` can show that a plain call was not made, but never that a task is not still running.
    plain = write and step.confirm is not None
    as_task = await session.may_be_task(name, only_if_required=plain) if follows_tasks else None

    async def connect() -> None:
        nonlocal session
        session = await context.session(connection, write=write)

    return Call(
        lambda: _send(session, context, name, arguments, read_only=not write, repeatable=repeatable, as_task=as_task),
        {"connection": connection.name, "tool": name, "arguments": arguments},
        write=write,
        repeatable=repeatable,
        timeout=connection.spec.timeout,
        connection=connection,
        review=lambda: policy.review(connection, tool, arguments, context.scope, write=write),
        connect=connect,
        may_hide_errors=True,
        read_reply=lambda reply: _output(context, name, reply),
        may_be_task=bool(as_task),
        left_out=left_out,
    )


def _render_arguments(written: dict[str, Any] | str, scope: Scope) -> dict[str, Any]:
    arguments = render(written, scope)
    if not isinstance(arguments, dict):
        raise ChainstayError("invalid_arguments", f"`arguments` gave {kind_of(arguments)}, not an object.")
    nested = any(is_list(value) or isinstance(value, dict) for value in arguments.values())
    return without_tables(arguments) if nested else arguments


async def _fit(
    step: McpCall,
    context: CallContext,
    connection: ResolvedConnection,
    tools: dict[str, policy.Tool],
    name: str,
    rendered: dict[str, Any],
) -> tuple[policy.Tool, dict[str, Any], list[str]]:
    """The tool, its converted arguments, and the optional ones that were left out."""
    tool = tools.get(name)
    if tool is None:
        known = suggest(name, (each for each in tools if policy.is_allowed(connection.spec, each)), "tools")
        raise ChainstayError("unknown_tool", f"The connection {connection.name!r} has no tool {name!r}. {known}")
    by_agent = context.batch.part is not None
    if not by_agent:
        policy.check_governed(tool)
    if id(tool) not in _schemas:
        _schemas[id(tool)] = (tool, Schema(tool.get("inputSchema") or {}))
    schema = _schemas[id(tool)][1]
    left_out = [
        key
        for key, value in rendered.items()
        if (value is None or value == "") and key not in schema.required and _is_empty(step, context, key, value)
    ]
    given = {key: value for key, value in rendered.items() if key not in left_out}
    try:
        return tool, await context.compute(lambda given, _: _convert(schema, given), given), left_out
    except ChainstayError as error:
        raise ChainstayError(
            error.code, f"The arguments do not fit {name}: {error.message}", details=error.details
        ) from None


def _convert(schema: Schema, arguments: dict[str, Any]) -> Any:
    """Bytes go as base64 to a tool that does not take them as an object."""
    try:
        return schema.convert(arguments)
    except ChainstayError:
        if (encoded := with_base64(arguments)) == arguments:
            raise
        return schema.convert(encoded)


def _is_empty(step: McpCall, context: CallContext, key: str, value: Any) -> bool:
    if value == "":
        return step.omit_empty
    if isinstance(step.arguments, dict):
        written = step.arguments[key]
        return isinstance(written, str) and uses_data(written)
    return bool({"row", "chunk"} & context.scope.keys())  # A whole row as the arguments: its nulls are empty cells.


async def _send(
    session: "Session", context: CallContext, name: str, arguments: dict[str, Any], **how: Any
) -> dict[str, Any]:
    # Asking for progress costs a table more than it tells: its rows are the progress.
    progress = None if context.is_among_many else context.progress
    reply = await session.call_tool(name, arguments, on_progress=progress, resume=context.answer, **how)
    return await compute(_output, context, name, reply)


def _output(context: CallContext, name: str, reply: dict[str, Any]) -> dict[str, Any]:
    content = reply.get("content") or []
    structured = reply.get("structuredContent")
    if reply.get("isError"):
        said = "\n".join(blocks.readable(content)) or as_text(structured) or "it gave no message"
        raise ChainstayError("tool_error", f"{name} failed: {said}")
    if structured is None:
        texts = blocks.texts_of(content)
        # Claude is given the blocks themselves, which a list would repeat.
        structured = "\n".join(texts) if context.batch.part and len(texts) > 1 else blocks.text_value(content)
    return {"result": structured, "content": content}
