"""One request to Claude, in a conversation whose tools the worker calls."""

from typing import Any

from cachetools import LRUCache
from temporalio import activity

from chainstay.clients.claude.reply import Json
from chainstay.clients.claude.tools import error_result, output_result
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.engine.claude.conversation import (
    Conversation,
    Exchange,
    Opening,
)
from chainstay.engine.claude.costs import count_cost
from chainstay.engine.claude.prompts import find_account, stream_name
from chainstay.engine.claude.turns import Turns, useless
from chainstay.errors import suggest
from chainstay.json_values import dumps
from chainstay.nodes.agent import Agent
from chainstay.nodes.base.claude_step import ClaudeStep, Turn
from chainstay.protocol.batch import Batch, BatchResult
from chainstay.protocol.conversation import PLACE, Heard, Next, Place
from chainstay.storage.values import INLINE_BYTES

_SKIPPED = "This call may or may not have taken effect. A person chose to go on without its result. Do not repeat it."
_PARTLY = "It may have changed something before it failed, so do not repeat it."
_recent: LRUCache[tuple[str, Any], list[Exchange]] = LRUCache(32)
"""The exchanges of the conversations that this process had last, so that a turn reads only what is new."""


@activity.defn(name=Turn.activity)
@translates_errors
async def claude_turn(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: Turn, context: CallContext) -> Call:
    place = Place(**context.scope[PLACE])
    conversation = Conversation(context, place.folder)
    opening = await conversation.opening()
    request = {"connection": "claude", "tool": opening.prompt.model, "arguments": {"turn": place.turn + 1}}
    turn = _WorkerTurn(step.owner, context, place, conversation, opening)
    return Call(turn.take, request, write=False, costly=True, timed=False, timeout=step.owner.request_timeout)


class _WorkerTurn:
    """Tells Claude how its last calls went, and tells the workflow which it asks for next."""

    def __init__(
        self, step: ClaudeStep, context: CallContext, place: Place, conversation: Conversation, opening: Opening
    ) -> None:
        self._owner = step
        self._context = context
        self._place = place
        self._conversation = conversation
        self._opening = opening
        self._turns = Turns(step, context, opening)

    async def take(self) -> dict[str, Any]:
        context, place, stream = self._context, self._place, stream_name(self._context)
        # Among a row's entries, the replies that a replaced attempt got are dropped, and others take their place.
        name = (place.folder, context.entries and context.entries.journal.about["by"])
        earlier = _recent.pop(name, [])[: place.turn]
        earlier += await self._conversation.exchanges(len(earlier), place.turn)
        exchange = await self._conversation.find(place.turn)
        if exchange is None:
            exchange = await self._ask(earlier, stream)
            writes = any(offer.write for call in exchange.calls if (offer := self._opening.offers.get(call["name"])))
            exchange = await self._conversation.append(place.turn, exchange, writes=writes)
        else:  # The worker that got the reply died before it was counted, or before watchers had all of it.
            count_cost(context, self._opening.prompt.model, exchange.reply.usage)
            if self._opening.prompt.stream:
                context.live_output.start(stream)
                context.live_output.text(stream, exchange.reply.text, last=True)
        following = self._next(exchange)
        if self._turns.is_answer(exchange):
            output = self._turns.output([*earlier, exchange])
            cleaned = context.redacted.without_credentials(output, dumps(output))
            if context.entries:
                following.output = cleaned
            else:
                following.answer = f"{place.folder}/answer"
                await context.values.blobs.put(following.answer, dumps(cleaned))
        else:
            _recent[name] = [*earlier, exchange]
        return {"result": following.model_dump(), "usage": exchange.reply.usage}

    async def _ask(self, earlier: list[Exchange], stream: str) -> Exchange:
        last = earlier[-1] if earlier else Exchange(message={"content": []}, events=[])
        heard = {each.index: each for each in self._place.heard}
        said = [self._result(call, heard.get(index)) for index, call in enumerate(last.calls)]
        exchange = await self._turns.take(await find_account(self._owner, self._context), earlier, said, stream)
        if problem := self._turns.out_of_steps([*earlier, exchange]):
            raise useless(exchange, problem)
        if len(dumps(self._next(exchange))) > INLINE_BYTES * 3 // 4:  # The workflow cannot read a blob.
            raise useless(
                exchange,
                f"Claude asked for {len(exchange.calls):,} tool calls at once, which is too many, so none ran.",
            )
        doubted = [call["name"] for index, call in enumerate(last.calls) if self._in_doubt(call, heard.get(index))]
        exchange.wrote, exchange.doubted = self._place.wrote, sorted({*last.doubted, *doubted})
        return exchange

    def _result(self, call: Json, heard: Heard | None) -> Json:
        if heard is None:
            error = f"There is no tool {call['name']!r}. {suggest(call['name'], self._opening.offers, 'tools')}"
        elif heard.skipped:
            error = _SKIPPED
        elif heard.error is not None:
            error = f"{heard.error} {_PARTLY}" if self._in_doubt(call, heard) else heard.error
        else:
            return output_result(call["id"], self._context.scope[f"{PLACE}.{heard.index}"])
        return error_result(call["id"], error)

    def _in_doubt(self, call: Json, heard: Heard | None) -> bool:
        """A server's error says that its tool did not work. A flow's leaves the earlier steps done."""
        if heard is None:
            return False
        return heard.skipped or (heard.error is not None and heard.wrote and self._is_flow(call["name"]))

    def _is_flow(self, name: str) -> bool:
        offer = self._opening.offers[name]
        tools = self._owner.tools if isinstance(self._owner, Agent) and offer.source is None else []
        return any(tool.id == offer.name and tool.flows_used() for tool in tools)

    def _next(self, exchange: Exchange) -> Next:
        """A tool that was not offered gets no activity, and so cannot run."""
        following = Next()
        for index, call in enumerate(exchange.calls):
            if offer := self._opening.offers.get(call["name"]):
                part = offer.part(call["name"])
                following.calls.setdefault(part, []).append(index)
                following.targets[part] = offer.name if offer.source is None else f"{offer.name} on {offer.source}"
        return following
