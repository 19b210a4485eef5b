"""Opens a conversation whose tools the worker calls. The workflow runs its turns."""

import asyncio

from cachetools import LRUCache
from temporalio import activity

from chainstay.clients.claude.reply import Json
from chainstay.clients.claude.tools import api_names, api_schema
from chainstay.connections import policy
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.engine.claude.conversation import Conversation, Offer, Opening
from chainstay.engine.claude.mcp_servers import McpServer, find_servers
from chainstay.engine.claude.prompts import Prompt, find_account, render_prompt
from chainstay.flow.model import Flow
from chainstay.json_values import digest, dumps
from chainstay.nodes.agent import Agent, FlowTool, Tool
from chainstay.nodes.base.claude_step import ClaudeStep
from chainstay.protocol.batch import Batch, BatchResult, Job
from chainstay.protocol.conversation import Place

_described: LRUCache[str, list[Json]] = LRUCache(64)


@activity.defn(name=Agent.activity)
@translates_errors
async def agent(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: ClaudeStep, context: CallContext) -> Call:
    prompt = await render_prompt(step, context)
    await find_account(step, context)
    servers = [server for server in await find_servers(step, context) if server.enabled]
    offers = await find_offers(step, context, servers)
    request = prompt.request(servers=[server.name for server in servers])

    async def send() -> Job:
        conversation = await Conversation.of(context, context.job_name, prompt)
        await conversation.begin(await opening_of(prompt, offers))
        # After a `retry` it takes up the last reply, whose calls the journal knows.
        place = Place(folder=conversation.folder, turn=max(await conversation.length() - 1, 0))
        if last := await conversation.find(place.turn):
            place.wrote = last.wrote
        data = {"place": place.model_dump(), "notes": [*prompt.notes, *missing_tools(servers, offers)]}
        return Job(kind="agent", data=data, scope=await context.job_scope())

    return Call(send, request, write=False, costly=True, delegated=True)


async def find_offers(step: ClaudeStep, context: CallContext, servers: list[McpServer]) -> list[Offer]:
    offers = [await _own(tool, context) for tool in (step.tools if isinstance(step, Agent) else ())]
    for found in await asyncio.gather(*(_discover(server, context) for server in servers), return_exceptions=True):
        if isinstance(found, BaseException):
            raise found
        offers += found
    return offers


async def opening_of(prompt: Prompt, offers: list[Offer]) -> Opening:
    by_pair = {(offer.source or "", offer.name): offer for offer in offers}
    named = {name: by_pair[pair] for name, pair in api_names(by_pair).items()}
    key = digest(dumps(named))
    tools = _described.get(key) or _described.setdefault(key, await asyncio.to_thread(_describe, named))
    return Opening(prompt=prompt, offers=named, tools=tools)


def missing_tools(servers: list[McpServer], offers: list[Offer]) -> list[str]:
    return [note for server in servers if (note := _missing(server, offers))]


async def _discover(server: McpServer, context: CallContext) -> list[Offer]:
    connection = await server.resolved(context)
    session = await context.session(connection)
    return [
        Offer(
            source=server.name,
            name=name,
            description=str(tool.get("description") or tool.get("title") or ""),
            input_schema=schema if isinstance(schema := tool.get("inputSchema"), dict) else {},
            write=not policy.is_read_only(connection.spec, tool),
        )
        for name, tool in (await session.tools(refresh=not context.is_among_many)).items()
        if server.allows(connection, name)
    ]


async def _own(tool: Tool, context: CallContext) -> Offer:
    description, inputs = tool.description, tool.inputs
    if isinstance(tool, FlowTool):
        flow = context.flow(tool.flow)
        description, inputs = description or flow.description, flow.inputs if inputs is None else inputs
    write = isinstance(tool, FlowTool) or tool.may_write()
    schema = Flow.model_construct(name=tool.id, inputs=inputs, steps=[]).input_schema()
    return Offer(source=None, name=tool.id, description=description, input_schema=schema, write=write)


def _missing(server: McpServer, offers: list[Offer]) -> str:
    """A misspelt allow-list would otherwise only show as a poor answer."""
    names = [offer.name for offer in offers if offer.source == server.name]
    wanted = server.tools or ([] if isinstance(server.written, str) else server.written.tools)
    absent = [pattern for pattern in wanted if not any(policy.matches(name, [pattern]) for name in names)]
    if absent:
        return f"{server.name} offers no tool {' or '.join(map(repr, absent))}."
    return "" if names else f"{server.name} offers no tools."


def _describe(offers: dict[str, Offer]) -> list[Json]:
    tools: list[Json] = [
        {"name": name, "description": offer.description, "input_schema": api_schema(offer.input_schema)}
        for name, offer in offers.items()
    ]
    if tools:  # The rows of a table share this much of the prefix.
        tools[-1]["cache_control"] = {"type": "ephemeral"}
    return tools
