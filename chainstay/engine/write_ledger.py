"""Carries a table's outcomes over to a retry, in which earlier steps may have changed, moved or added rows."""

import asyncio
from typing import Any

from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call_pipeline import CallPipeline, Slot
from chainstay.engine.resend_rules import inherit, is_unknown
from chainstay.errors import ChainstayError
from chainstay.flow import rows
from chainstay.flow.step import CallStep
from chainstay.json_values import dumps
from chainstay.storage import result_pages
from chainstay.storage.journal import Entry, generation_folder, read_page
from chainstay.storage.values import Table

Place = tuple[int, int]
"""A page, and an index in the table."""


def _identity(item: Any) -> int:
    cells = rows.as_row(item)
    return hash(dumps({name: cell for name, cell in cells.items() if name not in rows.MARKERS}))


def _must_be_found(entry: Entry) -> bool:
    """Losing track of this entry could repeat a write."""
    entry = entry.get("before", entry)
    made = entry["state"] == "ok" or entry.get("ran") or entry.get("job")
    return is_unknown(entry) or entry["state"] == "job" or bool(entry.get("write") and made)


async def carry_over(work: BatchContext, caller: CallPipeline, step: CallStep, source: Table) -> None:
    blobs = work.runtime.blobs
    for generation in reversed(range(work.batch.run.generation)):
        folder = generation_folder(work.batch.run, work.batch.unit, generation)
        if (old := await result_pages.read_source(blobs, folder)) is not None:
            carrier = _Carrier(work, folder)
            if old.key == source.key:
                await carrier.in_place(old)
            else:
                await carrier.by_content(caller, step, old, source)
            return


class _Carrier:
    def __init__(self, work: BatchContext, folder: str) -> None:
        self._work = work
        self._blobs = work.runtime.blobs
        self._folder = folder
        self._recent: dict[int, dict[int, Entry]] = {}
        self._writes: dict[int, tuple[int, str | None]] = {}
        """The page and request digest of each old write that no new row has claimed."""

    async def in_place(self, old: Table) -> None:
        async for number, _, entries in result_pages.walk(self._blobs, self._folder, old):
            for entry in entries:
                self._add(number, entry["i"], entry)
            await self._work.journal.flush()

    async def by_content(self, caller: CallPipeline, step: CallStep, old: Table, new: Table) -> None:
        """A row is known by its cells; failing that by the call it makes; failing that by its place, if none moved."""
        places: dict[int, list[Place]] = {}
        async for number, items, entries in result_pages.walk(self._blobs, self._folder, old):
            for item, entry in zip(items, entries, strict=True):
                places.setdefault(_identity(item), []).append((number, entry["i"]))
                if _must_be_found(entry):
                    self._writes[entry["i"]] = (number, entry.get("before", entry).get("digest"))
        for alike in places.values():
            alike.reverse()
        strangers: list[Place] = []
        moved = len(old) != len(new)
        for number in range(len(new.pages)):
            for index, item in enumerate(await asyncio.to_thread(new.page, number), new.starts[number]):
                if alike := places.get(_identity(item), []):
                    place = alike.pop()
                    moved |= place[1] != index
                    await self._move(place, (number, index))
                else:
                    strangers.append((number, index))
            await self._work.journal.flush()
        if self._writes and strangers:
            await self._by_request(caller, old, new, strangers, moved=moved)
        if self._writes and strangers and not step.once:
            raise ChainstayError(
                "blocked",
                f"The table has changed, and {len(self._writes):,} rows that were already written cannot be recognised "
                "in it, so nothing was sent: a new row might repeat one of them. `audit` lists those writes. Give "
                "the step a `once` key to make such retries safe.",
            )

    async def _by_request(
        self, caller: CallPipeline, old: Table, new: Table, strangers: list[Place], *, moved: bool
    ) -> None:
        requests: dict[str | None, list[Place]] = {}
        for index, (number, request) in self._writes.items():
            requests.setdefault(request, []).append((number, index))
        left = []
        for number, index in strangers:
            slot = Slot(number, Entry(i=index, state="new"), await asyncio.to_thread(new.__getitem__, index))
            if (request := await caller.fingerprint(slot)) and requests.get(request):
                await self._move(requests[request].pop(0), (number, index))
            else:
                left.append((number, index))
        for number, index in [] if moved else list(left):
            if index in self._writes and await asyncio.to_thread(_only_gained, old, new, index):
                await self._move((self._writes[index][0], index), (number, index))
                left.remove((number, index))
        strangers[:] = left

    async def _move(self, old: Place, new: Place) -> None:
        if old[0] not in self._recent:
            if len(self._recent) > 20:
                del self._recent[next(iter(self._recent))]
            self._recent[old[0]] = await read_page(self._blobs, self._folder, old[0])
        self._writes.pop(old[1], None)
        if entry := self._recent[old[0]].get(old[1]):
            self._add(*new, entry)

    def _add(self, page: int, index: int, old: Entry) -> None:
        entry = inherit(old, index, self._work.batch.run.options)
        if len(entry) > 2 and not old.get("covered"):
            self._work.journal.add(page, entry)


def _only_gained(old: Table, new: Table, index: int) -> bool:
    """The row is the old one with cells filled in, as when its earlier failure has been put right."""
    before, after = rows.as_row(old[index]), rows.as_row(new[index])
    return all(cell is None or after.get(name) == cell for name, cell in before.items() if name not in rows.MARKERS)
