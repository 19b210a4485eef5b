"""Whether a flow provably changes nothing. Whatever cannot be known before it runs counts as a change."""

import asyncio

from chainstay.connections import policy, resolve
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.flow.connection import Connection
from chainstay.flow.model import Flow
from chainstay.flow.step import Step
from chainstay.nodes.agent import Agent
from chainstay.nodes.mcp_call import McpCall
from chainstay.templates.render import Scope, render_text, texts, uses_data
from chainstay.templates.sandbox import ENVIRONMENT

_PATIENCE = 5.0
"""How long a listing of the flows waits for their servers' hints."""


async def is_read_only(runtime: Runtime, flow: Flow) -> bool:
    scope = {ENVIRONMENT: runtime.secrets.variable}
    try:
        uses = await asyncio.to_thread(_tool_uses, runtime, flow, scope)
        if uses is None:
            return False
        async with asyncio.timeout(_PATIENCE):
            return all(await asyncio.gather(*(_only_reads(runtime, *use, scope) for use in uses)))
    except (ChainstayError, TimeoutError):
        return False


def _tool_uses(runtime: Runtime, flow: Flow, scope: Scope) -> list[tuple[Step, str, Connection]] | None:
    """The steps that only their servers can answer for, or None if the files already show a change."""
    uses = []
    flows = list(runtime.catalog.with_sub_flows(flow).values())
    for each in flows:
        declared = runtime.catalog.declared(each).connections
        steps = [step for _, _, step in each.every_step()]
        own_tools = [tool for step in steps if isinstance(step, Agent) for tool in step.tools]
        for step in (*steps, *own_tools):
            if (step.may_write() and step.effect != "tools") or getattr(step, "servers", None):
                return None
            for written in step.connections_used():
                name = _fixed(written, scope) if isinstance(written, str) else written.inline_name
                connection = declared.get(name) if isinstance(written, str) else written
                if connection is None or any(uses_data(text) for _, text in texts(connection.address())):
                    return None
                if connection.notify:  # A wait on this connection starts that flow.
                    told = runtime.catalog.with_sub_flows(runtime.catalog.named(connection.notify))
                    flows += [other for other in told.values() if other not in flows]
                if step.effect == "tools":
                    uses.append((step, name, connection))
    return uses


async def _only_reads(runtime: Runtime, step: Step, name: str, connection: Connection, scope: Scope) -> bool:
    called = [_fixed(step.tool, scope)] if isinstance(step, McpCall) else None
    tools = await (await runtime.sessions.shared(resolve.resolve(name, connection, scope))).tools()
    reachable = called or [tool for tool in tools if policy.is_allowed(connection, tool)]
    return all(tool in tools and policy.is_read_only(connection, tools[tool]) for tool in reachable)


def _fixed(written: str, scope: Scope) -> str:
    if uses_data(written):
        raise ChainstayError("template", "Only a run knows this value.")
    return render_text(written, scope)
