"""Sends a table's prompts through the Message Batches API. Each turn of a conversation is in another batch."""

import asyncio
from typing import Any

from temporalio import activity

from chainstay.activities import agent, claude_tool, mcp_message_stream
from chainstay.clients.claude.client import Account
from chainstay.clients.claude.reply import Json, Reply
from chainstay.clients.claude.tools import connector_fields, error_result, output_result
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.engine.claude.batch_replies import RowRequests
from chainstay.engine.claude.batch_tools import call_tool
from chainstay.engine.claude.batched_table import BatchedTable
from chainstay.engine.claude.conversation import Exchange, Opening
from chainstay.engine.claude.mcp_servers import find_servers
from chainstay.engine.claude.prompts import Prompt, cleared, find_account, render_prompt
from chainstay.engine.claude.turns import Turns
from chainstay.errors import ChainstayError, suggest
from chainstay.json_values import digest, dumps, loads
from chainstay.nodes.base.claude_step import ClaudeStep, ToolCall
from chainstay.nodes.mcp_message import McpMessage
from chainstay.protocol.batch import Batch, BatchResult
from chainstay.protocol.names import MESSAGE_BATCH


@activity.defn(name=MESSAGE_BATCH)
@translates_errors
async def message_batch(batch: Batch) -> BatchResult:
    rows = _Rows()
    return await run_batch(batch, rows.prepare, around=rows.table.around)


class _Rows:
    """Prepares the rows of one activity."""

    def __init__(self) -> None:
        self.table = BatchedTable()
        self._openings: dict[str, Opening] = {}
        self._lock = asyncio.Lock()

    async def prepare(self, step: ClaudeStep, context: CallContext) -> Call:
        prompt, account = await render_prompt(step, context), await find_account(step, context)
        offered = await mcp_message_stream.for_connector(step, context) if isinstance(step, McpMessage) else None
        if offered is None:
            servers = [server.name for server in await find_servers(step, context) if server.enabled]
            opening, connector = await self._opening(step, context, prompt), None
            writes = [offer.name for offer in opening.offers.values() if offer.write]
        else:
            servers = [each.server.name for each in offered]
            opening = Opening(prompt=prompt)
            connector = connector_fields([each.server for each in offered]) if offered else {}
            writes = [f"some of those of {each.server.name}" for each in offered if each.write]
        if writes:
            raise ChainstayError(
                "blocked",
                f"With `via: batch` every tool must be read-only, and these are not: {', '.join(writes[:10])}. Narrow "
                "the step's tools, or list those that change nothing under the server's `read_only`.",
            )
        output: dict[str, Any] = {}

        async def find_answer() -> None:
            once = step.once and await context.text(step.once)
            turns = _BatchedTurns(step, context, opening, connector)
            output.update(await self.table.answer(context, account, once, lambda asks: turns.converse(account, asks)))

        async def send() -> dict[str, Any]:
            for note in prompt.notes:
                context.note(note)
            return output | {"usage": {}}  # It is counted with its batch, whatever becomes of the row.

        return Call(send, prompt.request(servers=servers), write=False, costly=True, timed=False, connect=find_answer)

    async def _opening(self, step: ClaudeStep, context: CallContext, prompt: Prompt) -> Opening:
        """The tools are stored, since Claude's thinking is signed against them, and a day may pass between turns."""
        servers = [server for server in await find_servers(step, context) if server.enabled]
        name = f"tools-{digest(dumps([[server.name, server.tools] for server in servers]))}"
        async with self._lock:
            while name not in self._openings:
                journal = context.shared.journal
                if found := await journal.blobs.find(f"{journal.folder}/{name}"):
                    self._openings[name] = Opening.model_validate(loads(found))
                    continue
                offers = await agent.find_offers(step, context, servers)
                for note in agent.missing_tools(servers, offers):
                    context.note(note)
                opening = await agent.opening_of(prompt.model_copy(update={"messages": []}), offers)
                await journal.create(name, dumps(opening.model_dump()))
        return self._openings[name].model_copy(update={"prompt": prompt})


class _BatchedTurns(Turns):
    """One row's conversation, as far as the replies have come."""

    async def converse(self, account: Account, requests: RowRequests) -> dict[str, Any]:
        self._requests = requests
        exchanges: list[Exchange] = []
        while not (exchanges and self.is_answer(exchanges[-1])):
            if problem := exchanges and self.out_of_steps(exchanges):
                raise ChainstayError("model_error", problem)
            calls = exchanges[-1].calls if exchanges else []
            said = [await self._call(call, f"{requests.last_id}/{index}") for index, call in enumerate(calls)]
            exchanges.append(await self.take(account, exchanges, said, None))
        return self.output(exchanges) | {"cost_usd": None}

    async def _ask(self, account: Account, request: Json, stream: str | None) -> Reply:
        return await self._requests.ask(cleared(self._context, request))

    async def _call(self, asked: Json, name: str) -> Json:
        offers = self._opening.offers
        if (offer := offers.get(asked["name"])) is None:
            return error_result(
                asked["id"], f"There is no tool {asked['name']!r}. {suggest(asked['name'], offers, 'tools')}"
            )

        async def prepare(step: ToolCall, context: CallContext) -> Call:
            return await claude_tool.prepare_asked(step, context, offer, asked)

        try:
            return output_result(asked["id"], await call_tool(self._context, offer.part(asked["name"]), name, prepare))
        except ChainstayError as error:
            return error_result(asked["id"], error.message)
