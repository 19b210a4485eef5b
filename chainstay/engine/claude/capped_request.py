"""Sends one request to Claude under the run's `max_cost`."""

import os
import time
from collections.abc import Awaitable, Callable

from chainstay.clients.claude.client import Account, Claude
from chainstay.clients.claude.prices import price
from chainstay.clients.claude.reply import Json, Reply
from chainstay.clients.claude.token_bounds import counted_bound, has_document, input_bound
from chainstay.engine.call import CallContext
from chainstay.engine.claude.caps import Caps, Quote
from chainstay.engine.metrics import record_tokens
from chainstay.errors import ChainstayError
from chainstay.nodes.base.claude_step import ClaudeStep
from chainstay.protocol.interrupts import NeedsMoneyError
from chainstay.protocol.record import Usage, total_tokens
from chainstay.storage.spending import Hold, Seen

_WORTH_COUNTING = 4_000
_POLL_SECONDS = 0.05
_SETTLING_SECONDS = 10.0


def seen_in(usage: Usage, input_tokens: int, cut_at: int) -> Seen:
    """What a reply says about the next. One that was cut off at a lowered limit wanted more, by an unknown amount."""
    output = usage.get("output_tokens", 0)
    added = total_tokens(usage) - output - input_tokens
    return Seen(output_tokens=max(output, 2 * cut_at), added_tokens=max(added, 0))


async def send_within_caps(
    step: ClaudeStep, context: CallContext, account: Account, body: Json, send: Callable[[Json], Awaitable[Reply]]
) -> Reply:
    caps = Caps(context.shared)
    quote = caps.quote(body, input_bound(body))
    if has_document(body) or (quote.input_tokens > _WORTH_COUNTING and 2 * quote.for_input > await caps.left()):
        quote = caps.quote(body, await counted_bound(context.client(Claude), account, body))
    while True:
        name, usage, cut_at = os.urandom(8).hex(), Usage(), 0
        cost: int | None = 0
        try:
            limit = await _wait_for_money(step, context, caps, name, quote)
            cost = None
            try:
                reply = await send(body | {"max_tokens": limit})
            except ChainstayError as error:
                details = error.details or {}
                if _is_fully_known(details):
                    usage = details.get("usage", {})
                    cost = price(body["model"], usage)
                if details.get("stop_reason") != "max_tokens" or limit == body["max_tokens"]:
                    raise
                cut_at = limit
                context.spend(usage)
                record_tokens(context.batch.run.flow, usage)
            else:
                usage, cost = reply.usage, price(body["model"], reply.usage)
                return reply
        finally:
            await caps.settle(name, cost, seen_in(usage, quote.input_tokens, cut_at))


async def _wait_for_money(step: ClaudeStep, context: CallContext, caps: Caps, name: str, quote: Quote) -> int:
    """Gives the request's `max_tokens`. Half of the money stays free, so that a crash does not tie all of it up."""
    shared, sharers = context.shared, 2 * (step.concurrency if context.is_for_a_row else 1)
    while True:
        # Rounded, so that a sub-flow's cap does not store its hold anew each time that an outer cap is asked again.
        until = (time.time() // _SETTLING_SECONDS + 2) * _SETTLING_SECONDS + step.request_timeout
        hold = Hold(call=context.key, until=until)
        granted = await caps.hold(name, hold, [quote], sharers)
        if granted.refusal:
            raise granted.refusal
        if granted.quotes:
            shared.need_time(step.request_timeout)
            return granted.quotes[0].max_tokens
        if granted.for_batches:
            raise NeedsMoneyError(shared.run_age())
        await shared.idle(_POLL_SECONDS)


def _is_fully_known(details: Json) -> bool:
    """Whether a failure says all that its request has cost. One with no details was never sent."""
    turned_away = details.get("status") not in (None, 502, 504) and not total_tokens(details["usage"])
    return not details or "stop_reason" in details or turned_away
