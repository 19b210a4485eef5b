"""Sends Claude one prompt with MCP servers, which Anthropic's connector calls, or else the worker."""

from typing import Any

from chainstay.activities import agent
from chainstay.clients.claude.client import Account, Reply
from chainstay.clients.claude.messages import whole_secrets
from chainstay.clients.claude.tools import connector_fields
from chainstay.engine.call import Call, CallContext
from chainstay.engine.claude import connector
from chainstay.engine.claude.conversation import Conversation, Exchange, Opening, later_messages, output_of, usage_of
from chainstay.engine.claude.mcp_servers import find_sources
from chainstay.engine.claude.prompts import Prompt, ask, find_account, render_prompt, stream_name
from chainstay.errors import ChainstayError, NotRunError, TransientError
from chainstay.json_values import digest, dumps
from chainstay.nodes.mcp_message import McpMessage
from chainstay.protocol.record import Usage, add_counts, total_tokens


async def prepare(step: McpMessage, context: CallContext) -> Call:
    if step.via == "worker" or (step.via is None and step.connections):
        return await agent.prepare(step, context)
    prompt = await render_prompt(step, context)
    account = await find_account(step, context)
    linked = [(source, await source.link(context)) for source in await find_sources(step, context)]
    if step.via is None and not all(connector.is_https(link) for source, link in linked if source.enabled):
        return await agent.prepare(step, context)
    # The API checks even the address of a server whose tools are off.
    offered = [connector.offer(source, link) for source, link in linked if source.enabled or connector.is_https(link)]
    write = any(each.write for each in offered)

    async def connect() -> None:
        for each in offered:
            await context.work.hold(each.link, write=each.write)

    message = _Message(step, context, prompt, account, offered)
    request = prompt.request(servers=[each.server.name for each in offered])
    return Call(message.send, request, write=write, costly=True, timed=False, connect=connect)


class _Message:
    """A conversation through the connector: one request, and one more after each `pause_turn`."""

    def __init__(
        self, step: McpMessage, context: CallContext, prompt: Prompt, account: Account, offered: list[connector.Offered]
    ) -> None:
        self._step = step
        self._context = context
        self._work = context.work
        self._prompt = prompt
        self._account = account
        self._offered = offered
        self._write = any(each.write for each in offered)

    async def send(self) -> dict[str, Any]:
        context, work = self._context, self._work
        # Unlike its key, this outlasts a failure. So no attempt starts a paused conversation from the top.
        call = digest(dumps([work.batch.unit, context.entry["i"], context.scope.get("row")]))
        conversation = await Conversation.of(work, call, self._prompt)
        work.notes.update(dict.fromkeys(self._prompt.notes))
        exchanges = await conversation.exchanges(0, await conversation.length())
        opening = await conversation.opening() if exchanges else Opening(prompt=self._prompt)
        while True:
            reply = await self._ask(opening.prompt, exchanges)
            exchange = Exchange(message=reply.message, events=whole_secrets(reply.events, work.runtime.secrets.redact))
            if reply.stop_reason != "pause_turn":
                break
            await conversation.begin(opening)
            exchanges.append(await conversation.append(len(exchanges), exchange, writes=self._write))
            self._count(reply.usage)
            await self._may_go_on(opening.prompt, exchanges)
        output = output_of(opening, [*exchanges, exchange])
        if exchange.calls or reply.stop_reason == "tool_use":
            names = ", ".join(dict.fromkeys(call["name"] for call in exchange.calls))
            problem = f"Claude asked the worker, not the connector, to run {names or 'a tool'}. Set `via: worker`."
            raise self._spoilt(problem, reply)
        if not output["text"].strip() and not output["tool_calls"]:
            raise self._spoilt("Claude's reply is empty. Reword the prompt.", reply)
        # The call path adds the output's usage, which includes the paused requests that were counted as they came.
        self._count({name: -count for name, count in usage_of(exchanges).items()})
        return output

    async def _ask(self, prompt: Prompt, exchanges: list[Exchange]) -> Reply:
        servers = connector_fields([each.server for each in self._offered]) if self._offered else {}
        stream = stream_name(self._context, len(exchanges)) if prompt.stream else None
        body = prompt.body(later_messages(exchanges, [])) | servers
        try:
            return await ask(self._step, self._context, self._account, body, stream)
        except ChainstayError as error:
            if not isinstance(error, TransientError):
                self._note_writes((error.details or {}).get("tools", []))
            raise

    async def _may_go_on(self, prompt: Prompt, exchanges: list[Exchange]) -> None:
        left = self._work.batch.tokens_left
        if len(exchanges) >= prompt.max_steps:
            message = (
                f"Claude had no answer when it reached `max_steps` ({prompt.max_steps}). Raise it, or ask for less."
            )
            raise ChainstayError("model_error", message)
        if left is not None and total_tokens(self._context.entry["usage"]) > left:
            raise ChainstayError("too_large", "The run has used more than its `max_total_tokens`.")
        for each in self._offered:
            if await self._work.runtime.controls.paused(each.link, write=each.write):
                raise NotRunError("blocked", f"The connection {each.link.name!r} was paused in mid-conversation.")
        if not await self._work.pulse.fence(self._context.entry["i"]):
            raise NotRunError("connection", "The worker lost touch with Temporal while Claude's turn was paused.")

    def _spoilt(self, problem: str, reply: Reply) -> ChainstayError:
        self._note_writes(reply.connector_calls)
        return ChainstayError("model_error", problem, details={"usage": reply.usage, "stop_reason": reply.stop_reason})

    def _note_writes(self, tools: list[str]) -> None:
        """A reply that is of no use has still run its tools, so not even `retry` may ask for it again."""
        if any(each.may_write(tool) for each in self._offered for tool in tools):
            self._context.entry["ran"] = True

    def _count(self, usage: Usage) -> None:
        if usage:
            self._context.entry["usage"] = add_counts(self._context.entry.get("usage", {}), usage)
