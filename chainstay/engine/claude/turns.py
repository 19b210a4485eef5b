"""One turn of a conversation with Claude, whether the worker calls the tools or Anthropic's connector does."""

from typing import Any

from chainstay.clients.claude.client import Account
from chainstay.clients.claude.messages import whole_secrets
from chainstay.clients.claude.output_schema import read_answer
from chainstay.clients.claude.reply import Json, Reply
from chainstay.clients.claude.turn import take_turn
from chainstay.engine.call import CallContext
from chainstay.engine.claude.conversation import Exchange, Opening, later_messages, output_of, spoken
from chainstay.engine.claude.prompts import ask
from chainstay.errors import ChainstayError
from chainstay.nodes.agent import Agent
from chainstay.nodes.base.claude_step import ClaudeStep


class Turns:
    """Asks Claude for its next reply, judges it, and makes the step's output from the last."""

    def __init__(self, step: ClaudeStep, context: CallContext, opening: Opening, connector: Json | None = None) -> None:
        """`connector` holds the request's fields for Anthropic's connector, if that calls the tools."""
        self._step = step
        self._context = context
        self._opening = opening
        self._prompt = opening.prompt
        self._connector = connector

    async def take(self, account: Account, earlier: list[Exchange], said: list[Json], stream: str | None) -> Exchange:
        """`said` is what the user's side adds: tool results, or nothing after the prompt or a pause."""
        last = earlier[-1] if earlier else Exchange(message={"content": []}, events=[])
        if misfit := earlier and self.is_final(last) and self._misfit(last):
            said = [{"type": "text", "text": f"That answer does not fit the schema. {misfit} Give it again."}]
        body = self._prompt.body(later_messages(earlier, [])) | (self._connector or {})
        if self._opening.tools:
            body |= {"tools": self._opening.tools, "cache_control": {"type": "ephemeral"}}
        taken = await take_turn(
            lambda request: self._ask(account, request, stream if self._prompt.stream else None),
            body,
            said,
            tokens_used=sum(last.reply.usage.values()),
            max_tool_result=self._prompt.max_tool_result,
            schema=self._prompt.output_schema,
            schema_in_words=last.schema_in_words,
        )
        exchange = Exchange(
            said=taken.said,
            whole=[] if said == taken.said else said,
            message=taken.reply.message,
            events=whole_secrets(taken.reply.events, self._context.secrets.clean_text),
            schema_in_words=taken.schema_in_words,
            corrected=last.corrected or bool(misfit),
        )
        if problem := self._problem([*earlier, exchange]):
            raise useless(exchange, problem)
        return exchange

    def is_final(self, exchange: Exchange) -> bool:
        return exchange.reply.stop_reason not in ("tool_use", "pause_turn")

    def is_answer(self, exchange: Exchange) -> bool:
        return self.is_final(exchange) and not self._misfit(exchange)

    def out_of_steps(self, exchanges: list[Exchange]) -> str:
        """Why the conversation may not go on after these, if it has had its `max_steps`."""
        if len(exchanges) < self._prompt.max_steps or self.is_answer(exchanges[-1]):
            return ""
        wanted = ", ".join(dict.fromkeys(call["name"] for call in exchanges[-1].calls))
        unmade = f" Its last calls ({wanted}) were not made." if wanted else ""
        most = self._prompt.max_steps
        return f"Claude had no answer when it reached `max_steps` ({most}).{unmade} Raise it, or ask for less."

    def output(self, exchanges: list[Exchange]) -> dict[str, Any]:
        output, schema = output_of(self._opening, exchanges), self._prompt.output_schema
        if isinstance(self._step, Agent):
            # Its answer is what it said after its last tool call, and not its remarks on the way.
            start = max((index for index, each in enumerate(exchanges) if each.said), default=0)
            output["text"] = spoken(exchanges[start:])
            output["data"] = None if schema is None else read_answer(exchanges[-1].reply.text, schema)[0]
        if not output["text"].strip():
            self._context.note("Claude used its tools and then ended without any text.")
        return output

    async def _ask(self, account: Account, request: Json, stream: str | None) -> Reply:
        return await ask(self._step, self._context, account, request, stream)

    def _problem(self, exchanges: list[Exchange]) -> str:
        exchange = exchanges[-1]
        stop_reason, final = exchange.reply.stop_reason, self.is_final(exchange)
        if self._connector is not None and (exchange.calls or stop_reason == "tool_use"):
            names = ", ".join(dict.fromkeys(call["name"] for call in exchange.calls))
            return f"Claude asked the worker, not the connector, to run {names or 'a tool'}. Set `via: worker`."
        if bool(exchange.calls) != (stop_reason == "tool_use"):
            return f"Claude's tool calls do not match its stop reason ({stop_reason}), so none ran. Try again."
        if final and (misfit := self._misfit(exchange)) and (exchange.corrected or self.out_of_steps(exchanges)):
            return f"Claude's answer does not fit `output_schema`. {misfit}"
        if (
            final
            and not spoken(exchanges).strip()
            and not any(each.calls or each.reply.connector_calls for each in exchanges)
        ):
            return "Claude's reply is empty. Reword the prompt."
        return ""

    def _misfit(self, exchange: Exchange) -> str:
        schema = self._prompt.output_schema
        return "" if schema is None else read_answer(exchange.reply.text, schema)[1]


def useless(exchange: Exchange, problem: str) -> ChainstayError:
    """The failure for a reply that is not kept, so that `retry` asks for another."""
    reply = exchange.reply
    ran = {"tools": reply.connector_calls} if reply.connector_calls else {}
    return ChainstayError(
        "model_error", problem, details={"usage": reply.usage, "stop_reason": reply.stop_reason, **ran}
    )
