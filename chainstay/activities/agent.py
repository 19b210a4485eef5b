"""Opens a conversation whose tools the worker calls. The workflow runs its turns."""

import asyncio

from chainstay.activities.rounds import row_scope
from chainstay.clients.claude.reply import Json
from chainstay.clients.claude.tools import api_names, api_schema
from chainstay.connections import policy
from chainstay.engine.call import Call, CallContext
from chainstay.engine.claude.conversation import Conversation, Offer, Opening
from chainstay.engine.claude.mcp_servers import McpServer, find_sources
from chainstay.engine.claude.prompts import find_account, render_prompt
from chainstay.flow.model import Flow
from chainstay.nodes.agent import Agent, FlowTool, HttpTool, Tool
from chainstay.nodes.base.claude_step import ClaudeStep
from chainstay.protocol.conversation import Place
from chainstay.protocol.messages import Job


async def prepare(step: ClaudeStep, context: CallContext) -> Call:
    work = context.work
    prompt = await render_prompt(step, context)
    await find_account(step, context)
    sources = [source for source in await find_sources(step, context) if source.enabled]
    offers = [await _own(tool, context) for tool in (step.tools if isinstance(step, Agent) else ())]
    for found in await asyncio.gather(*(_discover(source, context) for source in sources), return_exceptions=True):
        if isinstance(found, BaseException):
            raise found
        offers += found
    request = prompt.request(servers=[source.name for source in sources])

    async def send() -> Job:
        conversation = await Conversation.of(work, context.entry["key"], prompt)
        by_pair = {(offer.source or "", offer.name): offer for offer in offers}
        named = {name: by_pair[pair] for name, pair in api_names(by_pair).items()}
        await conversation.begin(Opening(prompt=prompt, offers=named, tools=await asyncio.to_thread(_describe, named)))
        # After a `retry` it takes up the last reply, whose calls the journal knows.
        place = Place(folder=conversation.folder, turn=max(await conversation.length() - 1, 0))
        if last := await conversation.find(place.turn):
            place.wrote = last.wrote
        notes = [*prompt.notes, *(_missing(source, offers) for source in sources)]
        data = {"place": place.model_dump(), "notes": list(filter(None, notes))}
        return Job(kind="agent", data=data, scope=await row_scope(context))

    return Call(send, request, write=False, costly=True, delegated=True)


async def _discover(source: McpServer, context: CallContext) -> list[Offer]:
    work, link = context.work, await source.link(context)
    session = await work.runtime.sessions.for_call(link, work.batch, write=False)
    return [
        Offer(
            source=source.name,
            name=name,
            description=str(tool.get("description") or tool.get("title") or ""),
            input_schema=schema if isinstance(schema := tool.get("inputSchema"), dict) else {},
            write=not policy.is_read_only(link.spec, tool),
        )
        for name, tool in (await session.tools(refresh=not work.table)).items()
        if source.allows(link, name)
    ]


async def _own(tool: Tool, context: CallContext) -> Offer:
    description, inputs = tool.description, tool.inputs
    if isinstance(tool, FlowTool):
        flow = (await context.work.runtime.definition(context.work.batch.run.definition))[tool.flow].flow
        description, inputs = description or flow.description, flow.inputs if inputs is None else inputs
    write = isinstance(tool, FlowTool) or (isinstance(tool, HttpTool) and tool.method.upper() != "GET")
    schema = Flow.model_construct(name=tool.id, inputs=inputs, steps=[]).input_schema()
    return Offer(source=None, name=tool.id, description=description, input_schema=schema, write=write)


def _missing(source: McpServer, offers: list[Offer]) -> str:
    """A misspelt allow-list would otherwise only show as a poor answer."""
    names = [offer.name for offer in offers if offer.source == source.name]
    wanted = source.tools or ([] if isinstance(source.written, str) else source.written.tools)
    absent = [pattern for pattern in wanted if not any(policy.matches(name, [pattern]) for name in names)]
    if absent:
        return f"{source.name} offers no tool {' or '.join(map(repr, absent))}."
    return "" if names else f"{source.name} offers no tools."


def _describe(offers: dict[str, Offer]) -> list[Json]:
    tools: list[Json] = [
        {"name": name, "description": offer.description, "input_schema": api_schema(offer.input_schema)}
        for name, offer in offers.items()
    ]
    if tools:  # The rows of a table share this much of the prefix.
        tools[-1]["cache_control"] = {"type": "ephemeral"}
    return tools
