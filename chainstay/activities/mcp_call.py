"""Calls one MCP tool."""

import math
import time
from typing import TYPE_CHECKING, Any

from chainstay.connections import policy
from chainstay.engine.call import Call, CallContext, ResolvedConnection
from chainstay.errors import ChainstayError, suggest
from chainstay.exact_json import parsed_or_text
from chainstay.json_schema.schema import Schema
from chainstay.json_values import as_text, is_list, kind_of, without_tables
from chainstay.nodes.mcp_call import McpCall
from chainstay.templates.render import Scope, render, uses_data

if TYPE_CHECKING:
    from chainstay.clients.mcp.session import Session

_RELIST_SECONDS = 5.0


class Schemas:
    """Tools' compiled schemas, which are kept as long as their listing is."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[policy.Tool, Schema]] = {}

    def of(self, tool: policy.Tool) -> Schema:
        if id(tool) not in self._known:
            if len(self._known) > 5000:
                self._known.clear()
            self._known[id(tool)] = (tool, Schema(tool.get("inputSchema") or {}))
        return self._known[id(tool)][1]

    async def close(self) -> None:
        self._known.clear()


async def prepare(step: McpCall, context: CallContext) -> Call:
    work = context.work
    name = await context.text(step.tool)
    link = await context.link(step.connection, name)
    rendered = await context.compute(_render_arguments, step.arguments)
    session = await work.runtime.sessions.current(link, work.batch)
    first_row = work.table and work.relisted == -math.inf  # A table is checked against the schema as it is now.
    if first_row:
        work.relisted = time.monotonic()
    try:
        tool, arguments, left_out = _fit(step, context, link, await session.tools(refresh=first_row), name, rendered)
    except ChainstayError as error:
        # The listing may be older than the tool. A table of bad rows asks only now and then.
        if (
            error.code not in ("unknown_tool", "invalid_arguments")
            or time.monotonic() - work.relisted < _RELIST_SECONDS
        ):
            raise
        work.relisted = time.monotonic()
        tool, arguments, left_out = _fit(step, context, link, await session.tools(refresh=True), name, rendered)
    write = not policy.is_read_only(link.spec, tool)

    async def connect() -> None:
        nonlocal session
        session = await work.runtime.sessions.for_call(link, work.batch, write=write)

    return Call(
        lambda: _send(session, context, name, arguments, write),
        {"connection": link.name, "tool": name, "arguments": arguments},
        write=write,
        repeatable=write and policy.is_idempotent(link.spec, tool),
        timeout=link.spec.timeout,
        link=link,
        review=lambda: policy.review(link, tool, arguments, context.scope, write=write),
        connect=connect,
        left_out=left_out,
    )


def _render_arguments(written: dict[str, Any] | str, scope: Scope) -> dict[str, Any]:
    arguments = render(written, scope)
    if not isinstance(arguments, dict):
        raise ChainstayError("invalid_arguments", f"`arguments` gave {kind_of(arguments)}, not an object.")
    nested = any(is_list(value) or isinstance(value, dict) for value in arguments.values())
    return without_tables(arguments) if nested else arguments


def _fit(
    step: McpCall,
    context: CallContext,
    link: ResolvedConnection,
    tools: dict[str, policy.Tool],
    name: str,
    rendered: dict[str, Any],
) -> tuple[policy.Tool, dict[str, Any], list[str]]:
    """The tool, its converted arguments, and the optional ones that were left out."""
    tool = tools.get(name)
    if tool is None:
        known = suggest(name, (each for each in tools if policy.is_allowed(link.spec, each)), "tools")
        raise ChainstayError("unknown_tool", f"The connection {link.name!r} has no tool {name!r}. {known}")
    by_agent = context.work.batch.part is not None
    if not by_agent:
        policy.check_governed(tool)
    schema = context.work.runtime.client(Schemas).of(tool)
    left_out = [
        key
        for key, value in rendered.items()
        if (value is None or value == "") and key not in schema.required and _is_empty(step, context, key, value)
    ]
    try:
        return tool, schema.convert({k: v for k, v in rendered.items() if k not in left_out}), left_out
    except ChainstayError as error:
        raise ChainstayError(
            error.code, f"The arguments do not fit {name}: {error.message}", details=error.details
        ) from None


def _is_empty(step: McpCall, context: CallContext, key: str, value: Any) -> bool:
    if value == "":
        return step.omit_empty
    if isinstance(step.arguments, dict):
        written = step.arguments[key]
        return isinstance(written, str) and uses_data(written)
    return "row" in context.scope  # A whole row as the arguments: its nulls are empty cells.


async def _send(
    session: "Session", context: CallContext, name: str, arguments: dict[str, Any], write: bool
) -> dict[str, Any]:
    # Asking for progress costs a table more than it tells: its rows are the progress.
    progress = None if context.work.table else context.progress
    reply = await session.call_tool(name, arguments, on_progress=progress, resume=context.answer, read_only=not write)
    content = reply.get("content") or []
    texts = [block["text"] for block in content if block.get("type") == "text"]
    structured = reply.get("structuredContent")
    if reply.get("isError"):
        said = "\n".join(texts) or as_text(structured) or "it gave no message"
        raise ChainstayError("tool_error", f"{name} failed: {said}")
    if structured is not None:
        return {"result": structured, "content": content}
    return {"result": parsed_or_text("\n".join(texts)) if texts else None, "content": content}
