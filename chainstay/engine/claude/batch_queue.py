"""Gathers the requests of a table's rows into message batches, within the API's limits and the run's `max_cost`."""

import asyncio
from dataclasses import dataclass
from functools import reduce

from chainstay.clients.claude import message_batches
from chainstay.clients.claude.client import Account, Claude
from chainstay.clients.claude.reply import Json
from chainstay.clients.claude.token_bounds import counted_bound, has_document, input_bound
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.claude.batch_ledger import UNDER_WAY, BatchLedger
from chainstay.engine.claude.caps import BATCHES, Caps, Quote, most_seen
from chainstay.errors import ChainstayError
from chainstay.json_values import dumps
from chainstay.protocol.record import COST
from chainstay.storage.batch_files import Asked
from chainstay.storage.entries import ANY_TIME
from chainstay.storage.spending import Hold, Seen

_REQUEST_BYTES = 32_000_000
_SHORT_WAIT = 5.0
"""A longer one is left to the workflow."""
_WRAPPING_BYTES = 130
"""What a request's id and `max_tokens` add."""


@dataclass(slots=True)
class _Queued:
    digest: str
    model: str
    max_tokens: int
    rest: bytes
    """Its other fields, as JSON."""
    quote: Quote | None


class BatchQueue:
    """The requests of one activity that have not been sent yet."""

    def __init__(self, shared: BatchContext, ledger: BatchLedger) -> None:
        self._shared = shared
        self._ledger = ledger
        self._caps = Caps(shared)
        self._queued: dict[str, _Queued] = {}
        self._sent: set[str] = set()
        self._bytes = 0
        self._connector = False
        self._lock = asyncio.Lock()
        self.due = 0.0
        """No batch is created before this."""
        self.closed = False
        """It takes no more: it is too early, a batch was turned away, or the money is used up for now."""
        self.refusal: ChainstayError | None = None
        """Set if `max_cost` will never have room."""

    async def add(self, custom_id: str, digest: str, account: Account, body: Json) -> None:
        if self.closed:
            return
        await self._ledger.api()  # So that a missing key is this row's failure, and loses no other's request.
        rest = dumps({name: value for name, value in body.items() if name != "max_tokens"})
        if len(rest) > _REQUEST_BYTES:
            raise ChainstayError("too_large", "The request is too large for Anthropic. Shorten the prompt.")
        quote = self._caps.quote(body, input_bound(body), batch=True) if self._caps else None
        if quote and has_document(body):
            counted = await counted_bound(self._shared.runtime.client(Claude), account, body)
            quote = self._caps.quote(body, counted, batch=True)
        async with self._lock:
            size = len(rest) + _WRAPPING_BYTES
            if len(self._queued) >= message_batches.MOST_REQUESTS or self._bytes + size > message_batches.MOST_BYTES:
                progress = self._shared.progress
                await self.send(rows_left=progress["total"] - progress["done"] - len(self._sent))
            if not (self.closed or custom_id in self._sent or custom_id in self._queued):
                self._queued[custom_id] = _Queued(digest, body["model"], body["max_tokens"], rest, quote)
                self._bytes += size
                self._connector |= "mcp_servers" in body

    async def send(self, rows_left: int = 0) -> None:
        """Makes a batch of as many as there is money for. The others are asked for again by a later pass."""
        queued, self._queued, self._bytes = self._queued, {}, 0
        if not queued:
            return
        if self.due - self._shared.now() > _SHORT_WAIT:
            self.closed = True
            return
        while (left := self.due - self._shared.now()) > 0:
            await self._shared.idle(left)
        limits, most = [each.max_tokens for each in queued.values()], 0
        if quotes := [each.quote for each in queued.values() if each.quote]:
            before = self._hold().model_copy(update={"until": ANY_TIME})
            sharers, fewest = max(rows_left, len(quotes)), await self._worth_a_batch(len(quotes))
            granted = await self._caps.hold(BATCHES + self._ledger.folder, before, quotes, sharers, fewest)
            limits, most = [each.max_tokens for each in granted.quotes], sum(each.most for each in granted.quotes)
            self.refusal, self.closed = granted.refusal, len(limits) < len(queued)
        requests, lines = [], []
        for (custom_id, each), limit in zip(queued.items(), limits, strict=False):
            bound = each.quote.input_tokens if each.quote else 0
            requests.append(Asked(custom_id, each.digest, each.model, limit, limit < each.max_tokens, bound))
            lines.append(
                b'{"custom_id":"%s","params":{"max_tokens":%d,%s}' % (custom_id.encode(), limit, each.rest[1:])
            )
        self._sent.update(queued)
        queued.clear()
        if lines:
            await self._ledger.create(requests, lines, most=most, connector=self._connector)
            self.closed |= self._ledger.entries[-1]["state"] != "working"

    async def update_caps(self, *, ended: bool = False) -> None:
        """Once the step has `ended`, nobody follows a batch that is left, so no other request should wait for it."""
        if self._caps:
            learnt = (Seen(**entry["task"].get("seen", {})) for entry in self._ledger.entries)
            hold = self._hold()
            hold.until = ANY_TIME if self._ledger.under_way() and not ended else 0
            await self._caps.set(BATCHES + self._ledger.folder, hold, reduce(most_seen, learnt, Seen()))

    async def _worth_a_batch(self, wanted: int) -> int:
        """If the money will not last anyway, ever smaller batches would only put off the stop, by up to a day each."""
        ended = [entry["usage"] for entry in self._ledger.entries if "usage" in entry]
        answered = sum(entry["task"]["size"] for entry in self._ledger.entries if "usage" in entry)
        expected = wanted * sum(usage.get(COST, 0) for usage in ended) // max(answered, 1)
        return max(answered // 10, 1) if expected > await self._caps.left() else 1

    def _hold(self) -> Hold:
        """A batch that ended before the run had a cap is in the cap's own count already."""
        entries = self._ledger.entries
        return Hold(
            call=self._ledger.folder,
            amount=sum(entry["task"]["most"] for entry in entries if entry["state"] in UNDER_WAY),
            paid=sum(entry["usage"].get(COST, 0) for entry in entries if entry["task"].get("capped")),
        )
