"""One request to Claude, in a conversation whose tools the worker calls."""

from typing import Any

from chainstay.clients.claude.output_schema import read_answer
from chainstay.clients.claude.reply import Json
from chainstay.clients.claude.tools import tool_result
from chainstay.clients.claude.turn import take_turn
from chainstay.engine.call import Call, CallContext
from chainstay.engine.claude.conversation import (
    Conversation,
    Exchange,
    Opening,
    Recent,
    later_messages,
    output_of,
    spoken,
)
from chainstay.engine.claude.prompts import ask, find_account, stream_name
from chainstay.errors import ChainstayError, suggest
from chainstay.json_values import as_text, dumps
from chainstay.nodes.agent import Agent
from chainstay.nodes.base.claude_step import Turn
from chainstay.protocol.conversation import PLACE, Heard, Next, Place
from chainstay.storage.values import INLINE_BYTES

_SKIPPED = "This call may or may not have taken effect. A person chose to go on without its result. Do not repeat it."
_PARTLY = "It may have changed something before it failed, so do not repeat it."


async def prepare(step: Turn, context: CallContext) -> Call:
    place = Place(**context.scope[PLACE])
    conversation = Conversation(context.work, place.folder)
    turn = _Turn(step, context, place, conversation, await conversation.opening())
    request = {"connection": "claude", "tool": turn.model, "arguments": {"turn": place.turn + 1}}
    return Call(turn.take, request, write=False, costly=True, timed=False)


class _Turn:
    def __init__(
        self, step: Turn, context: CallContext, place: Place, conversation: Conversation, opening: Opening
    ) -> None:
        self._owner = step.owner
        self._context = context
        self._place = place
        self._conversation = conversation
        self._opening = opening
        self._schema = opening.prompt.output_schema
        self._stream = stream_name(context) if opening.prompt.stream else None
        self.model = opening.prompt.model

    async def take(self) -> dict[str, Any]:
        recent = self._context.work.runtime.client(Recent)
        earlier = recent.take(self._place.folder)[: self._place.turn]
        earlier += await self._conversation.exchanges(len(earlier), self._place.turn)
        exchange = await self._conversation.find(self._place.turn)
        if exchange is None:
            exchange = await self._ask(earlier)
            self._check(exchange, earlier)
            writes = any(offer.write for call in exchange.calls if (offer := self._opening.offers.get(call["name"])))
            exchange = await self._conversation.append(self._place.turn, exchange, writes=writes)
        elif self._stream:  # The worker that got the reply may have died before watchers had all of it.
            self._context.work.feed.start(self._stream)
            self._context.work.feed.text(self._stream, exchange.reply.text, last=True)
        following = Next(calls=self._parts(exchange))
        if self._is_final(exchange) and not self._misfit(exchange):
            following.answer = await self._store_answer([*earlier, exchange])
        else:
            recent.keep(self._place.folder, [*earlier, exchange])
        return {"result": following.model_dump(), "usage": exchange.reply.usage}

    async def _ask(self, earlier: list[Exchange]) -> Exchange:
        last = earlier[-1] if earlier else Exchange(message={"content": []}, events=[])
        heard = {each.index: each for each in self._place.heard}
        said = [self._result(call, heard.get(index)) for index, call in enumerate(last.calls)]
        if misfit := earlier and self._is_final(last) and self._misfit(last):
            said = [{"type": "text", "text": f"That answer does not fit the schema. {misfit} Give it again."}]
        body = self._opening.prompt.body(later_messages(earlier, []))
        if self._opening.tools:
            body |= {"tools": self._opening.tools, "cache_control": {"type": "ephemeral"}}
        account = await find_account(self._owner, self._context)
        taken = await take_turn(
            lambda request: ask(self._owner, self._context, account, request, self._stream),
            body,
            said,
            tokens_used=sum(last.reply.usage.values()),
            max_tool_result=self._opening.prompt.max_tool_result,
            schema=self._schema,
            schema_in_words=last.schema_in_words,
        )
        doubted = [call["name"] for index, call in enumerate(last.calls) if self._in_doubt(call, heard.get(index))]
        return Exchange(
            said=taken.said,
            whole=[] if said == taken.said else said,
            message=taken.reply.message,
            events=taken.reply.events,
            schema_in_words=taken.schema_in_words,
            wrote=self._place.wrote,
            doubted=sorted({*last.doubted, *doubted}),
            corrected=last.corrected or bool(misfit),
        )

    def _result(self, call: Json, heard: Heard | None) -> Json:
        if heard is None:
            error = f"There is no tool {call['name']!r}. {suggest(call['name'], self._opening.offers, 'tools')}"
        elif heard.skipped:
            error = _SKIPPED
        elif heard.error is not None:
            error = f"{heard.error} {_PARTLY}" if self._in_doubt(call, heard) else heard.error
        else:
            output = self._context.scope[f"{PLACE}.{heard.index}"]
            value = output["body"] if "body" in output else output["result"]
            if "content" not in output:
                return tool_result(call["id"], [{"type": "text", "text": as_text(value)}])
            return tool_result(call["id"], output["content"], structured=None if isinstance(value, str) else value)
        return tool_result(call["id"], [{"type": "text", "text": error}], is_error=True)

    def _in_doubt(self, call: Json, heard: Heard | None) -> bool:
        """A server's error says that its tool did not work. A flow's leaves the earlier steps done."""
        if heard is None:
            return False
        return heard.skipped or (heard.error is not None and heard.wrote and self._is_flow(call["name"]))

    def _is_flow(self, name: str) -> bool:
        offer = self._opening.offers[name]
        tools = self._owner.tools if isinstance(self._owner, Agent) and offer.source is None else []
        return any(tool.id == offer.name and tool.flows_used() for tool in tools)

    def _check(self, exchange: Exchange, earlier: list[Exchange]) -> None:
        """Comes before the reply is kept, so that `retry` asks for another."""
        reply, most = exchange.reply, self._opening.prompt.max_steps
        final, out_of_steps = self._is_final(exchange), self._place.turn + 1 >= most
        if bool(exchange.calls) != (reply.stop_reason == "tool_use"):
            problem = f"Claude's tool calls do not match its stop reason ({reply.stop_reason}), so none ran. Try again."
        elif final and (misfit := self._misfit(exchange)) and (exchange.corrected or out_of_steps):
            problem = f"Claude's answer does not fit `output_schema`. {misfit}"
        elif final and not spoken([*earlier, exchange]).strip() and not any(each.calls for each in earlier):
            problem = "Claude's reply is empty. Reword the prompt."
        elif not final and out_of_steps:
            wanted = ", ".join(dict.fromkeys(call["name"] for call in exchange.calls))
            unmade = f" Its last calls ({wanted}) were not made." if wanted else ""
            problem = f"Claude had no answer when it reached `max_steps` ({most}).{unmade} Raise it, or ask for less."
        elif len(dumps(self._parts(exchange))) > INLINE_BYTES // 2:  # The workflow cannot read a blob.
            problem = f"Claude asked for {len(exchange.calls):,} tool calls at once, which is too many, so none ran."
        else:
            return
        raise ChainstayError("model_error", problem, details={"usage": reply.usage, "stop_reason": reply.stop_reason})

    def _is_final(self, exchange: Exchange) -> bool:
        return exchange.reply.stop_reason not in ("tool_use", "pause_turn")

    def _misfit(self, exchange: Exchange) -> str:
        return "" if self._schema is None else read_answer(exchange.reply.text, self._schema)[1]

    def _parts(self, exchange: Exchange) -> dict[str, list[int]]:
        """A tool that was not offered gets no activity, and so cannot run."""
        parts: dict[str, list[int]] = {}
        for index, call in enumerate(exchange.calls):
            if offer := self._opening.offers.get(call["name"]):
                part = f"own:{offer.name}" if offer.source is None else f"mcp:{call['name']}"
                parts.setdefault(part, []).append(index)
        return parts

    async def _store_answer(self, exchanges: list[Exchange]) -> str:
        work, output = self._context.work, output_of(self._opening, exchanges)
        if isinstance(self._owner, Agent):
            # Its answer is what it said after its last tool call, and not its remarks on the way.
            start = max((index for index, each in enumerate(exchanges) if each.said), default=0)
            output["text"] = spoken(exchanges[start:])
            output["data"] = None if self._schema is None else read_answer(exchanges[-1].reply.text, self._schema)[0]
        if not output["text"].strip():
            work.notes["Claude used its tools and then ended without any text."] = None
        key = f"{self._place.folder}/answer"
        await work.runtime.blobs.put(key, dumps(work.runtime.secrets.clean(output, dumps(output))))
        return key
