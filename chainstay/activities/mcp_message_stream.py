"""Sends Claude one prompt with MCP servers, which Anthropic's connector calls, or else the worker."""

from typing import Any

from temporalio import activity

from chainstay.activities import agent
from chainstay.clients.claude.client import Account
from chainstay.clients.claude.tools import connector_fields
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.engine.claude import connector
from chainstay.engine.claude.conversation import Conversation, Opening, usage_of
from chainstay.engine.claude.mcp_servers import find_servers
from chainstay.engine.claude.prompts import Prompt, find_account, render_prompt, stream_name
from chainstay.engine.claude.turns import Turns
from chainstay.errors import ChainstayError, NotRunError, TransientError
from chainstay.json_values import digest, dumps
from chainstay.nodes.mcp_message import McpMessage
from chainstay.protocol.batch import Batch, BatchResult
from chainstay.protocol.interrupts import BatchInterruptError


@activity.defn(name="mcp_message_stream")
@translates_errors
async def mcp_message_stream(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def for_connector(step: McpMessage, context: CallContext) -> list[connector.Offered] | None:
    """The servers as the connector is told of them. None if the worker calls them."""
    if step.via == "worker" or (step.via != "connector" and step.connections):
        return None
    if caps := context.batch.run.caps:  # Within one request, the connector may read any amount of tool results.
        if step.via == "connector":
            message = "What a request to the connector costs has no bound, so `max_cost` needs `via: worker`."
            raise ChainstayError("blocked", message, details=caps[-1].as_details())
        context.note("Under `max_cost` the worker calls the servers, since the connector's cost has no bound.")
        return None
    servers = [(server, await server.resolved(context)) for server in await find_servers(step, context)]
    if step.via != "connector" and not all(connector.is_https(each) for server, each in servers if server.enabled):
        return None
    # The API checks even the address of a server whose tools are off.
    return [connector.offer(server, each) for server, each in servers if server.enabled or connector.is_https(each)]


async def prepare(step: McpMessage, context: CallContext) -> Call:
    if (offered := await for_connector(step, context)) is None:
        return await agent.prepare(step, context)
    prompt = await render_prompt(step, context)
    account = await find_account(step, context)

    async def connect() -> None:
        for each in offered:
            await context.check_pause(each.connection, write=each.write)

    return Call(
        lambda: _converse(step, context, prompt, account, offered),
        prompt.request(servers=[each.server.name for each in offered]),
        write=any(each.write for each in offered),
        costly=True,
        timed=False,
        timeout=step.request_timeout * prompt.max_steps,
        connect=connect,
    )


async def _converse(
    step: McpMessage, context: CallContext, prompt: Prompt, account: Account, offered: list[connector.Offered]
) -> dict[str, Any]:
    """One request, and one more after each `pause_turn`."""
    # Named by the row, since a retry gives a failed call a new key, and must not start a paused conversation again.
    name = digest(dumps([*context.place, context.scope.get("row", context.scope.get("chunk"))]))
    conversation = await Conversation.of(context, name, prompt)
    for note in prompt.notes:
        context.note(note)
    exchanges = await conversation.exchanges(0, await conversation.length())
    opening = await conversation.opening() if exchanges else Opening(prompt=prompt)
    turns = Turns(step, context, opening, connector_fields([each.server for each in offered]) if offered else {})
    while True:
        try:
            exchange = await turns.take(account, exchanges, [], stream_name(context, len(exchanges)))
        except ChainstayError as error:
            ran = () if isinstance(error, TransientError) else (error.details or {}).get("tools", ())
            if any(each.may_write(tool) for each in offered for tool in ran):
                context.has_written()  # A reply that is of no use has still run its tools.
            raise
        if turns.is_final(exchange):
            break
        await conversation.begin(opening)
        exchanges.append(
            await conversation.append(len(exchanges), exchange, writes=any(each.write for each in offered))
        )
        await _check_before_going_on(
            context, offered, context.spend(exchange.reply.usage), turns.out_of_steps(exchanges)
        )
    if exchanges:  # The pipeline adds the output's usage, which includes the requests that were counted as they came.
        context.spend({kind: -count for kind, count in usage_of(exchanges).items()})
    return turns.output([*exchanges, exchange])


async def _check_before_going_on(
    context: CallContext, offered: list[connector.Offered], used: int, problem: str
) -> None:
    if problem:
        raise ChainstayError("model_error", problem)
    if context.batch.tokens_left is not None and used > context.batch.tokens_left:
        raise ChainstayError("too_large", "The run has used more than its `max_total_tokens`.")
    try:
        for each in offered:
            await context.check_pause(each.connection, write=each.write)
    except BatchInterruptError:
        raise NotRunError("blocked", "A connection was paused in mid-conversation.") from None
    if not await context.may_go_on():
        raise NotRunError("connection", "The worker lost touch with Temporal while Claude's turn was paused.")
