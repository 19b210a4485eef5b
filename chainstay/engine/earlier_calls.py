"""Finds what every earlier attempt of a run made of a unit's calls, and gives each to the row that it belongs to now.

Earlier steps may have changed, moved, added or dropped rows in between. So a write is known by its request or by its
row's cells, and never by its position.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from chainstay.engine.write_ledger import Written, written
from chainstay.errors import ChainstayError
from chainstay.flow import rows
from chainstay.json_values import MISSING, dumps
from chainstay.protocol.messages import Run
from chainstay.storage import result_pages
from chainstay.storage.blobs import Blobs
from chainstay.storage.entries import Entry
from chainstay.storage.journal import JournalPage, generation_folder, page_folder, read_page, seal_page
from chainstay.storage.values import Table

Place = tuple[int, int]
"""A page, and an index in the table."""
RequestOf = Callable[[Any], Awaitable[tuple[str, bool] | None]]
"""Gives the digest of the call that a row would make and whether it may write, or None if it would make none."""


@dataclass(slots=True)
class EarlierCall:
    """Where an earlier attempt recorded a call."""

    generation: int
    place: Place
    in_table: bool
    request: str | None = None
    verdict: Written = Written.NO
    has_once_key: bool = False
    claimed: bool = False
    request_taken: bool = False
    """A row that would send this very request has it. A second such row is a second write."""
    cells: set[int] = field(default_factory=set)
    """The rows that it has belonged to."""


async def pages_of(source: Table | None) -> AsyncIterator[tuple[int, list[tuple[int, Any]]]]:
    """Each page's number, and its rows with their indexes. A single call is a table of one row, which has no cells."""
    if source is None:
        yield 0, [(0, MISSING)]
        return
    for number in range(len(source.pages)):
        yield number, list(enumerate(await asyncio.to_thread(source.page, number), source.starts[number]))


def _cells(item: Any) -> rows.Cells:
    if item is MISSING:
        return {}
    return {name: cell for name, cell in rows.as_row(item).items() if name not in rows.MARKERS and cell is not None}


def _identity(cells: rows.Cells) -> int:
    return hash(dumps(sorted(cells.items(), key=lambda pair: pair[0])))


class EarlierCalls:
    """The calls of one unit in the generations before this one. Reading a page seals it against stale workers."""

    def __init__(self, blobs: Blobs, run: Run, unit: str) -> None:
        self._blobs = blobs
        self._folders = [generation_folder(run, unit, generation) for generation in range(run.generation)]
        self._sources: dict[int, result_pages.Source | None] = {}
        self._pages: LRUCache[tuple[int, int], JournalPage] = LRUCache(20)
        self._writes: dict[str, EarlierCall] = {}
        self._reads: dict[int, list[EarlierCall]] = {}
        self._other_rows: set[int] = set()
        """Rows that were there before, and made no write."""
        self._columns: set[tuple[str, ...]] = set()
        self.unclaimed = 0

    async def open(self) -> None:
        """The first page is sealed before anything is read, since a stale worker must pass it to reach any other."""
        for generation, folder in enumerate(self._folders):
            first = await seal_page(self._blobs, folder, 0)
            source = await result_pages.read_source(self._blobs, folder)
            if source or first.torn or (first.entries and not first.about["table"]):
                self._sources[generation] = source

    async def entry(self, call: EarlierCall) -> Entry:
        name = (call.generation, call.place[0])
        if name not in self._pages:
            self._pages[name] = await read_page(self._blobs, page_folder(self._folders[call.generation], call.place[0]))
        return self._pages[name].entry(call.place[1])

    async def has_write(self) -> bool:
        await self._survey()
        return bool(self._writes)

    async def in_place(self, inputs: str) -> AsyncIterator[tuple[Place, EarlierCall]] | None:
        """If the last attempt made its calls from the same inputs, each is where it was. That takes no memory."""
        last = max(self._sources, default=None)
        source = None if last is None else self._sources[last]
        if last is None or source is None or source.inputs != inputs:
            return None
        return ((call.place, call) async for call, _, _ in self._walk(last))

    async def match(
        self, source: Table | None, request_of: RequestOf, *, one_call: bool, once: bool
    ) -> AsyncIterator[tuple[Place, EarlierCall]]:
        """Gives each row the earlier call that stands for it. It raises if a row might repeat a write."""
        await self._survey()
        if source is None and len(self._writes) <= 1:
            for call in list(self._writes.values()) or self._reads.get(_identity({}), [])[:1]:
                yield (0, 0), call
            return
        by_cells: dict[int, list[EarlierCall]] = defaultdict(list)
        by_request: dict[str | None, list[EarlierCall]] = defaultdict(list)
        for call in reversed(self._writes.values()):
            by_request[call.request].append(call)
            for cells in call.cells:
                by_cells[cells].append(call)
        left: list[tuple[Place, int, tuple[str, bool] | None, list[int]]] = []
        async for number, items in pages_of(source):
            for index, item in items:
                cells_now = _cells(item)
                identity = _identity(cells_now)
                request = await request_of(item) if self._writes else None
                if one_call and len(self._writes) == 1:  # Whichever row makes the call, it is the same call.
                    if request:
                        yield (number, index), next(iter(self._writes.values()))
                        return
                elif found := _claim_by_cells(by_cells.get(identity), request and request[0]):
                    yield (number, index), found
                elif request:
                    left.append(((number, index), identity, request, self._narrower(cells_now)))
                elif alike := self._reads.get(identity):
                    yield (number, index), alike.pop()
        strangers = []
        for place, identity, request, narrower in left:
            if request and (found := _claim_by_request(by_request.get(request[0]))):
                yield place, found
            else:
                strangers.append((place, identity, bool(request and request[1]), narrower))
        unknown_rows = 0
        for place, identity, may_write, narrower in strangers:
            gained = (call for cells in narrower for call in by_cells.get(cells, ()) if not call.claimed)
            if found := next(gained, None) if identity not in self._other_rows else None:
                found.claimed = True
                yield place, found
            elif alike := self._reads.get(identity):
                yield place, alike.pop()
            else:
                unknown_rows += may_write and identity not in self._other_rows
        self.unclaimed = sum(not call.claimed for call in self._writes.values())
        lost = sum(not call.claimed and not (once and call.has_once_key) for call in self._writes.values())
        if lost and unknown_rows:
            raise ChainstayError(
                "blocked",
                f"The table has changed, and {lost:,} rows that were already written cannot be recognised in it, so "
                "nothing was sent: a new row might repeat one of them. `audit` lists those writes. Give the step a "
                "`once` key to make such retries safe.",
            )

    def _narrower(self, cells: rows.Cells) -> list[int]:
        """What the row was if it has only gained cells, as when an earlier step's failure has been put right."""
        fitting = (names for names in self._columns if names and all(name in cells for name in names))
        return [_identity({name: cells[name] for name in names}) for names in sorted(fitting, key=len, reverse=True)]

    async def _survey(self) -> None:
        """A write is kept from whichever attempt last knew of it, and a read from the last attempt that had its row."""
        for generation in self._sources:
            reads: dict[int, list[EarlierCall]] = defaultdict(list)
            async for call, entry, item in self._walk(generation):
                cells = _cells(item)
                identity, key = _identity(cells), entry.get("key") or f"{generation}-{entry['i']}"
                known = self._writes.get(key)
                if call.verdict is not Written.NO:
                    call.cells = {identity, *(known.cells if known else ())}
                    call.request = call.request or (known.request if known else None)
                    self._columns.add(tuple(sorted(cells)))
                    if (
                        known
                        and known.verdict is Written.YES
                        and call.verdict is Written.MAYBE
                        and not entry.get("job")
                    ):
                        known.cells = call.cells  # Its success was reported after the next attempt had begun.
                    else:
                        self._writes[key] = call
                    continue
                if known and known.verdict is Written.MAYBE:
                    del self._writes[key]  # A person or `confirm` has settled it.
                self._other_rows.add(identity)
                if entry.get("job") or entry.get("before", entry)["state"] == "ok":
                    reads[identity].append(call)
            self._reads |= {identity: calls[::-1] for identity, calls in reads.items()}

    async def _walk(self, generation: int) -> AsyncIterator[tuple[EarlierCall, Entry, Any]]:
        folder, source = self._folders[generation], self._sources[generation]
        done = await result_pages.read_done(self._blobs, folder) if source else {}
        async for number, items in pages_of(source.table if source else None):
            page = await seal_page(self._blobs, folder, number, at_least=done[number].length if number in done else 0)
            self._pages[generation, number] = page
            for index, item in items:
                entry = page.entry(index)
                if not entry.get("covered"):
                    then = entry.get("before", entry)
                    call = EarlierCall(generation, (number, index), source is not None, then.get("digest"))
                    call.verdict, call.has_once_key = written(entry), "once" in then
                    yield call, entry, item


def _claim_by_cells(calls: list[EarlierCall] | None, request: str | None) -> EarlierCall | None:
    """The row is one that was written, although its request may now differ."""
    while calls:
        call = calls.pop()
        if not (call.request_taken and call.request == request):
            call.claimed = True
            call.request_taken |= call.request == request
            return call
    return None


def _claim_by_request(calls: list[EarlierCall] | None) -> EarlierCall | None:
    """The row would send what was sent, although its cells differ."""
    while calls:
        call = calls.pop()
        if not call.request_taken:
            call.claimed = call.request_taken = True
            return call
    return None
