"""What both Claude steps do alike: render the prompt, find the account, and make one request."""

import asyncio
import os
from functools import partial
from typing import Any

from pydantic import PositiveInt, TypeAdapter, ValidationError

from chainstay.clients.claude.client import Account, Claude, Reply
from chainstay.clients.claude.messages import opening_messages
from chainstay.clients.claude.models import resolve_model
from chainstay.clients.claude.reply import Json
from chainstay.connections.resolve import render_address
from chainstay.engine.call import CallContext
from chainstay.engine.claude.capped_request import send_within_caps
from chainstay.engine.claude.costs import count_cost
from chainstay.errors import ChainstayError, NoAnswerError, suggest
from chainstay.flow import connection
from chainstay.json_values import digest, dumps, loads, shorten
from chainstay.nodes.agent import Agent
from chainstay.nodes.base.claude_step import EFFORTS, ClaudeStep, Effort
from chainstay.protocol.record import Message
from chainstay.secrets.wait_links import without_links
from chainstay.templates.render import Scope, render, render_text

_COUNT, _SWITCH = (TypeAdapter(PositiveInt), "a whole number above 0"), (TypeAdapter(bool), "true or false")
_OPTIONS: dict[str, tuple[TypeAdapter[Any], str]] = {
    "max_tokens": _COUNT,
    "max_steps": _COUNT,
    "max_tool_result": _COUNT,
    "effort": (TypeAdapter(Effort | None), f"one of {EFFORTS}"),
    "stream": _SWITCH,
    "include_raw": _SWITCH,
}


class Prompt(Message):
    """A step's fields, filled in. It holds no credential."""

    model: str
    system: str
    messages: list[Json]
    max_tokens: int
    max_steps: int
    stream: bool
    include_raw: bool
    output_schema: Json | None
    notes: list[str]
    max_tool_result: int = 50_000
    effort: Effort | None = None

    def body(self, later: list[Json]) -> Json:
        given: Json = {"system": self.system} if self.system else {}
        given |= {"output_config": {"effort": self.effort}} if self.effort else {}
        return {"model": self.model, "max_tokens": self.max_tokens, **given, "messages": [*self.messages, *later]}

    def request(self, **more: Any) -> Json:
        """As the audit and a dry run show it."""
        shown = {"system", "messages", "max_tokens", "effort", "output_schema"}
        said = self.model_dump(include=shown, exclude_none=True)
        return {"connection": "claude", "tool": self.model, "arguments": said | more}


async def render_prompt(step: ClaudeStep, context: CallContext) -> Prompt:
    prompt = await context.compute(_render, step)
    written = prompt.model_dump()
    cleaned = context.secrets.clean(written, dumps(written))
    if cleaned != written:
        prompt = Prompt(**cleaned)
        prompt.notes.append("The prompt held a credential, which was not sent to Claude.")
    return prompt


def _render(step: ClaudeStep, scope: Scope) -> Prompt:
    options = {}
    for name, (kind, expected) in _OPTIONS.items():
        value = render(getattr(step, name), scope)
        try:
            options[name] = kind.validate_python(value)
        except ValidationError:
            raise ChainstayError("invalid_input", f"`{name}` gave {shorten(value, 60)!r}, not {expected}.") from None
    model, note = resolve_model(None if step.model is None else render_text(step.model, scope))
    system, messages = opening_messages(loads(dumps(render(step.prompt, scope))), render_text(step.system, scope))
    options["output_schema"] = step.output_schema if isinstance(step, Agent) else None
    return Prompt(model=model, system=system, messages=messages, notes=[note] if note else [], **options)


async def find_account(step: ClaudeStep, context: CallContext) -> Account:
    written = connection.Account()
    if step.account is not None:
        name, accounts = await context.text(step.account), (await context.declared()).accounts
        if name not in accounts:
            known = suggest(name[:100], accounts, "accounts")
            message = (
                f"There is no account {name[:100]!r}. {known} Declare it under `accounts`, or leave `account` out."
            )
            raise ChainstayError("invalid_input", message)
        written = accounts[name]
    source = written.api_key if step.api_key is None else step.api_key
    key = None if source is None else await context.text(source)
    for secret in (key, os.environ.get("ANTHROPIC_API_KEY"), os.environ.get("ANTHROPIC_AUTH_TOKEN")):
        context.secrets.keep((secret or "").strip())
    # Every request carries a key, so data may not choose the host.
    url = written.base_url and await context.compute(render_address, {"url": written.base_url, "token": "key"})
    return Account(key, url or None)


def stream_name(context: CallContext, request: int = 0) -> str:
    """The same on every attempt and on `retry`, so that a watcher withdraws the text that is replaced."""
    return digest(dumps([context.batch.run.journal, *context.place, request]))[:12]


def cleared(context: CallContext, body: Json) -> Json:
    """The request without any link that settles a wait. Raises if `max_total_tokens` is used up."""
    if context.batch.tokens_left is not None and context.batch.tokens_left <= 0:
        raise ChainstayError("too_large", "The run has used all of its `max_total_tokens`, so Claude was not asked.")
    hidden: Json = without_links(body)
    if hidden is not body:
        context.note("Claude was not shown a link that settles a wait. Add the link in a later step.")
    return hidden


async def ask(step: ClaudeStep, context: CallContext, account: Account, body: Json, stream: str | None) -> Reply:
    """One request, whose text goes to the run's live output under the name `stream`."""
    body, send = cleared(context, body), partial(_send, step, context, account, stream)
    await context.client(Claude).open(account)
    return await (send_within_caps(step, context, account, body, send) if context.batch.run.caps else send(body))


async def _send(step: ClaudeStep, context: CallContext, account: Account, stream: str | None, body: Json) -> Reply:
    claude = context.client(Claude)
    if stream:
        context.live_output.start(stream)
    try:
        async with asyncio.timeout(step.request_timeout):
            reply = await claude.send(
                account, body, stream=bool(stream), on_text=lambda text: context.live_output.text(stream or "", text)
            )
    except TimeoutError:
        message = f"Claude had not finished within {step.request_timeout:g} s. A longer `timeout` may help."
        raise NoAnswerError("timeout", message) from None
    except ChainstayError as error:
        count_cost(context, body["model"], (error.details or {}).get("usage", {}))
        raise
    count_cost(context, body["model"], reply.usage)
    if stream:
        context.live_output.text(stream, "", last=True)
    return reply
