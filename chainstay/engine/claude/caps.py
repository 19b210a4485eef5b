"""The rules of `max_cost`: a request is sent only once the most that it can cost has been set aside.

That is mostly its `max_tokens`, which a reply seldom comes near. So where money is short, a request goes with a lower
limit, and is sent again with a higher one if its reply is cut off there.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from chainstay.clients.claude.prices import price
from chainstay.clients.claude.reply import Json
from chainstay.engine.batch_context import BatchContext
from chainstay.errors import ChainstayError
from chainstay.protocol.messages import Cap
from chainstay.protocol.record import NANO
from chainstay.storage.spending import Hold, Seen, Spending
from chainstay.words import dollars

_USUAL_TOKENS = 4096
"""A limit goes below this only if the request would not fit otherwise, or in a batch of replies known to be short."""
_LEAST_TOKENS = 256
"""With room for fewer, a step's first request would most likely be paid for and cut off."""
_LEAST_IN_A_BATCH = 64
BATCHES = "batches of "
"""Starts the name of a hold for message batches, which may last a day."""


@dataclass(frozen=True, slots=True)
class Quote:
    """The most that one request can cost, in nanodollars."""

    input_tokens: int
    for_input: int
    per_input_token: int
    per_output_token: int
    max_tokens: int

    @property
    def most(self) -> int:
        return self.for_input + self.per_output_token * self.max_tokens

    def tokens_for(self, amount: int) -> int:
        return (amount - self.for_input) // self.per_output_token


@dataclass(frozen=True)
class Granted:
    """The first few of the requests that asked, each with its limit. With none, they must wait."""

    quotes: list[Quote]
    for_batches: bool = False
    """Only message batches are in the way."""
    refusal: ChainstayError | None = None


class Caps:
    """The caps that one step's requests are under: its flow's, and those of the flows around that."""

    def __init__(self, shared: BatchContext) -> None:
        run = shared.batch.run
        self._caps = run.caps
        self._logs = [shared.runtime.spending(cap.folder) for cap in run.caps]
        self._step = f"{run.flow} {shared.batch.step}"

    def __bool__(self) -> bool:
        return bool(self._caps)

    def quote(self, body: Json, input_tokens: int, *, batch: bool = False) -> Quote:
        model, kind = body["model"], "cache_creation_input_tokens" if _caches(body) else "input_tokens"
        # Caching for an hour costs more than the usual five minutes.
        tokens = input_tokens * (2 if _caches(body) == "1h" else 1)
        for_input = price(model, {kind: tokens}, batch=batch)
        with_output = price(model, {kind: tokens, "output_tokens": 1}, batch=batch)
        if not (for_input and with_output):
            cap = self._caps[-1]
            message = (
                f"No price is known for {model}, so the `max_cost` of {cap.flow} cannot be kept, and Claude was not "
                "asked. Use another model, upgrade genai-prices, or limit the run with `max_total_tokens` instead."
            )
            raise ChainstayError("blocked", message, details=cap.as_details())
        return Quote(
            input_tokens, for_input, -(-for_input // input_tokens), with_output - for_input, body["max_tokens"]
        )

    async def left(self) -> int:
        found = [await log.update(lambda spending: spending.committed) for log in self._logs]
        return min(_nanos(cap) - committed for cap, committed in zip(self._caps, found, strict=True))

    async def hold(self, name: str, before: Hold, quotes: Sequence[Quote], sharers: int, fewest: int = 1) -> Granted:
        """Sets money aside on top of `before`, for at least the `fewest` requests or for none.

        `sharers` is how many requests should be able to go side by side.
        """
        granted = Granted(list(quotes))
        for cap, log in zip(self._caps, self._logs, strict=True):
            granted = await log.update(partial(self._take, cap, name, before, granted.quotes, sharers, fewest))
            if not granted.quotes:
                break
        return granted

    async def set(self, name: str, hold: Hold, seen: Seen) -> None:
        """Replaces a hold outright.

        It is for message batches, whose journal entries say what they have cost and may yet cost.
        """

        def apply(cap: Cap, spending: Spending) -> None:
            spending.holds[name] = hold.model_copy(update={"generation": cap.generation})
            self._learn(spending, seen)

        for cap, log in zip(self._caps, self._logs, strict=True):
            await log.update(partial(apply, cap))

    async def settle(self, name: str, cost: int | None, seen: Seen) -> None:
        """Ends a request's hold. With a `cost` of None, all of it may have been spent."""

        def apply(spending: Spending) -> None:
            if hold := spending.holds.pop(name, None):
                spending.paid += cost or 0
                spending.lost += hold.amount if cost is None else 0
                self._learn(spending, seen)

        for log in self._logs:
            await log.update(apply)

    def _learn(self, spending: Spending, seen: Seen) -> None:
        if seen != Seen():
            spending.seen[self._step] = most_seen(spending.seen.get(self._step, Seen()), seen)

    def _take(
        self, cap: Cap, name: str, before: Hold, quotes: list[Quote], sharers: int, fewest: int, spending: Spending
    ) -> Granted:
        spending.holds.pop(name, None)
        for hold in spending.holds.values():
            if hold.call == before.call:  # The call is being made again, so the worker that had this has stopped.
                hold.until = 0
        now, seen = time.time(), spending.seen.get(self._step, Seen())
        live = [key for key, hold in spending.holds.items() if hold.generation == cap.generation and hold.until > now]
        live += [name] * bool(before.amount)
        free = _nanos(cap) - spending.committed - before.amount - before.paid
        fitted = []
        if spending.stopped_in != cap.generation:
            fitted = _fit(quotes, free, sharers, seen, alone=not live, batch=name.startswith(BATCHES))
            fitted = fitted if len(fitted) >= fewest else []
        amount = before.amount + sum(each.most for each in fitted)
        if amount or before.paid:
            update = {"amount": amount, "generation": cap.generation, "until": before.until if amount else 0}
            spending.holds[name] = before.model_copy(update=update)
        if fitted or live:
            return Granted(fitted, for_batches=all(key.startswith(BATCHES) for key in live))
        # From now on a smaller request is refused too, or an agent would go on after its flow tool was stopped.
        spending.stopped_in = cap.generation
        return Granted(
            [], refusal=_reached(cap, spending, "message batch" if name.startswith(BATCHES) else "request to Claude")
        )


def most_seen(first: Seen, second: Seen) -> Seen:
    return Seen(
        output_tokens=max(first.output_tokens, second.output_tokens),
        added_tokens=max(first.added_tokens, second.added_tokens),
    )


def _fit(quotes: list[Quote], free: int, sharers: int, seen: Seen, *, alone: bool, batch: bool) -> list[Quote]:
    """The first requests that `free` pays for, each with its limit.

    With `alone`, no request in flight will free more.
    """
    usual = _LEAST_IN_A_BATCH if batch and seen.output_tokens else _USUAL_TOKENS
    share, fitted = free // sharers, list[Quote]()
    for asked in quotes:
        quote = replace(asked, for_input=asked.for_input + seen.added_tokens * asked.per_input_token)
        limit = min(quote.max_tokens, max(quote.tokens_for(share), usual, 2 * seen.output_tokens))
        if (affordable := quote.tokens_for(free)) < limit:
            if fitted or not alone or affordable < min(quote.max_tokens, seen.output_tokens or _LEAST_TOKENS):
                break
            limit = affordable
        fitted.append(replace(quote, max_tokens=limit))
        free -= fitted[-1].most
    return fitted


def _reached(cap: Cap, spending: Spending, what: str) -> ChainstayError:
    lost = spending.committed - spending.all_paid
    unknown = f", and requests that got no whole answer may have cost {dollars(lost / NANO)} more" if lost else ""
    message = (
        f"The next {what} could pass the `max_cost` of {cap.flow}, {dollars(cap.dollars)}, so it was not "
        f"sent. {dollars(spending.all_paid / NANO)} is spent{unknown}. Raise `max_cost`, and `retry --reload` goes on."
    )
    return ChainstayError("too_large", message, details=cap.as_details())


def _nanos(cap: Cap) -> int:
    return round(cap.dollars * NANO)


def _caches(body: Json) -> str:
    """For how long the request has its prompt cached, if at all. Writing to the cache costs more than plain input."""
    blocks = (block for each in body["messages"] if isinstance(each["content"], list) for block in each["content"])
    marks = [mark for each in (body, *body.get("tools", ()), *blocks) if (mark := each.get("cache_control"))]
    return "1h" if any(isinstance(mark, dict) and mark.get("ttl") == "1h" for mark in marks) else "5m" * bool(marks)
