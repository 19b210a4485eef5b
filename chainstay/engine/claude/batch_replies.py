"""Gives a row the result of its request, or has the request put in the next message batch.

Nothing is recorded for a row that waits. Each pass takes its conversation from the start again, and finds the replies
so far by their ids: `ROW-REQUEST-TRY`.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from cachetools import LRUCache

from chainstay.clients.claude.client import Account
from chainstay.clients.claude.reply import Json, Reply
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call import CallContext
from chainstay.engine.claude.batch_ledger import UNDER_WAY, BatchLedger
from chainstay.engine.claude.batch_queue import BatchQueue
from chainstay.engine.earlier_calls import pages_of
from chainstay.errors import ChainstayError, NoReplyYetError, TransientError
from chainstay.json_values import digest, dumps
from chainstay.storage import result_pages
from chainstay.storage.batch_files import SHARD, Asked
from chainstay.storage.entries import Entry


class _Sent(NamedTuple):
    entry: Entry
    position: int
    asked: Asked


class BatchReplies:
    """All that the step's batches have been asked."""

    def __init__(self, shared: BatchContext, ledger: BatchLedger, queue: BatchQueue) -> None:
        self._shared = shared
        self.ledger = ledger
        self.queue = queue
        self._sent: dict[str, _Sent] = {}
        self._repeats: dict[int, int] | None = None
        self._shards: LRUCache[tuple[str, int], dict[int, Json]] = LRUCache(12)
        self._lock = asyncio.Lock()

    async def open(self) -> None:
        for entry in self.ledger.entries:
            if entry["state"] in ("ok", *UNDER_WAY):
                requests = await self.ledger.files(entry).requests()
                self._sent |= {each.custom_id: _Sent(entry, position, each) for position, each in enumerate(requests)}

    async def name_of(self, context: CallContext) -> str:
        """By its cells and not its position, so that a retry on a table that has changed finds what was paid for."""
        async with self._lock:
            if self._repeats is None:
                self._repeats = {index: count async for index, count in self._count_repeats()}
        return digest(dumps([self.ledger.folder, context.scope["row"], self._repeats.get(context.index, 0)]))

    def has_asked(self, row: str) -> bool:
        return f"{row}-0-0" in self._sent

    def find(self, custom_id: str) -> _Sent | None:
        return self._sent.get(custom_id)

    async def result(self, sent: _Sent) -> Json:
        name = (sent.entry["key"], sent.position // SHARD)
        async with self._lock:
            if name not in self._shards:
                self._shards[name] = await self.ledger.files(sent.entry).results(name[1])
            return self._shards[name][sent.position]

    def back_off(self, sent: _Sent, failures: int) -> None:
        """The whole of the next batch waits, since a row that it left behind might wait a day for another."""
        due = sent.entry["task"]["ended_at"] + self._shared.step.retry.interval(failures)
        self.queue.due = max(self.queue.due, due)

    async def _count_repeats(self) -> AsyncIterator[tuple[int, int]]:
        """For each row that is like an earlier one, its index and how many of those there are."""
        source = await result_pages.read_source(self._shared.runtime.blobs, self._shared.journal.folder)
        assert source
        counts: Counter[str] = Counter()
        async for _, items in pages_of(source.table):
            for index, item in items:
                if counts[cells := digest(dumps(item))]:
                    yield index, counts[cells]
                counts[cells] += 1


class RowRequests:
    """The requests of one row's conversation, in order."""

    def __init__(self, replies: BatchReplies, row: str, account: Account, attempts: int) -> None:
        self._replies = replies
        self._row = row
        self._account = account
        self._attempts = attempts
        self._number = 0
        self._useless: set[str] = set()
        self._inherited: str | None = None
        """The last result, if an earlier generation asked for it."""
        self.last_id = ""

    async def ask(self, body: Json) -> Reply:
        """Raises `NoReplyYetError` until the reply has come."""
        replies, ledger = self._replies, self._replies.ledger
        request, self._number, self._inherited = f"{self._row}-{self._number}", self._number + 1, None
        content, tries, failures, failed = _digest(body), 0, 0, None
        while sent := replies.find(custom_id := f"{request}-{tries}"):
            tries += 1
            is_earlier = sent.entry["task"]["generation"] < ledger.generation
            if is_earlier and (
                sent.asked.digest != content or custom_id in self._useless or not ledger.is_wanted(sent.entry)
            ):
                continue
            if sent.entry["state"] != "ok":
                raise NoReplyYetError
            self.last_id, self._inherited = custom_id, custom_id if is_earlier else None
            try:
                return (await ledger.api()).reply(body, await replies.result(sent))
            except TransientError as error:
                failures, failed = (failures, None) if is_earlier else (failures + 1, sent)
                if failures >= self._attempts:
                    tried = f" (tried {failures} times)" * (failures > 1)
                    raise ChainstayError(error.code, f"{error.message}{tried}") from None
            except ChainstayError as error:
                if not (sent.asked.lowered and (error.details or {}).get("stop_reason") == "max_tokens"):
                    raise
                failed = None
        self._inherited = None
        if failed:
            replies.back_off(failed, failures)
        await replies.queue.add(custom_id, content, self._account, body)
        raise NoReplyYetError

    def start_over(self) -> bool:
        """After a failure. If that came of an earlier generation's reply, a retry is to ask for another."""
        if self._inherited is None:
            return False
        self._useless.add(self._inherited)
        self._number, self._inherited = 0, None
        return True


def _digest(body: dict[str, Any]) -> str:
    """A server's token may have been renewed since."""
    servers = [server["url"] for server in body.get("mcp_servers", ())]
    return digest(dumps(body | {"mcp_servers": servers}))[:16]
