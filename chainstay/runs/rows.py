"""Pages through a table and searches it, reading only the stored pages that may hold what is wanted."""

import asyncio
import math
import time
from bisect import bisect_right
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from cachetools import LRUCache

from chainstay.engine.inner_entries import InnerEntries
from chainstay.flow import rows
from chainstay.flow.step import CallStep
from chainstay.json_values import as_text, dumps
from chainstay.protocol.decisions import overlap
from chainstay.runs.steps import StepCalls, inner_entries
from chainstay.storage import large_rows
from chainstay.storage.blobs import Blobs
from chainstay.storage.entries import SETTLED, Entry
from chainstay.storage.journal import page_folder, read_page
from chainstay.storage.result_pages import UNANSWERED, DonePage, shape
from chainstay.storage.values import Table

OUTCOMES = ("succeeded", "failed", "skipped", "waiting", "running", "pending", "withheld")
"""A dry run has withheld the calls that the real run would make."""
_OUTCOME_OF = {
    **dict.fromkeys(("asked", "doubt", "question", "listening"), "waiting"),
    **dict.fromkeys(("sending", "working", "confirming", "job"), "running"),
    **{"ok": "succeeded", "failed": "failed", "skipped": "skipped", "new": "pending"},
}
_ON_SKIPPED_ROWS = ("denied", "outcome_unknown")
_PAGES_AT_ONCE = 16
_done: LRUCache[str, DonePage] = LRUCache(10_000)
"""A page that is done never changes."""


@dataclass(frozen=True)
class RowFilter:
    """Which rows are wanted. What is left empty does not narrow them."""

    outcome: str = ""
    code: str = ""
    text: str = ""
    """Found in any cell or in the error, in any case."""
    wait: str = ""
    among: Sequence[tuple[int, int]] = ()
    """The first and last number of each stretch of rows that is worth reading."""

    def __bool__(self) -> bool:
        return bool(self.outcome or self.code or self.text or self.wait)


@dataclass
class ShownRow:
    """One row, with what became of it."""

    number: int
    """From 1, as in messages."""
    cells: dict[str, Any] = field(default_factory=dict)
    outcome: str = ""
    code: str = ""
    error: str = ""
    output: list[dict[str, Any]] = field(default_factory=list)
    """The rows that it makes in the step's output, with their marks."""
    entry: Entry | None = None
    inner: list[Entry] = field(default_factory=list)
    """The calls inside its sub-flow or agent, if those are made in the table's own activity."""

    def has_outcome(self, wanted: RowFilter) -> bool:
        entry: Any = self.entry or {}
        inside = entry.get("inner_rows", {}).get("errors", {})
        return (
            (wanted.outcome in ("", self.outcome) or (wanted.outcome == "failed" and bool(inside)))
            and (wanted.code in ("", self.code) or wanted.code in inside)
            and wanted.wait in ("", entry.get("wait"), *(each.get("wait") for each in self.inner))
        )

    def has_text(self, text: str) -> bool:
        return any(text in as_text(cell).casefold() for cell in (self.error, *self.cells.values()))


@dataclass
class RowPage:
    rows: list[ShownRow]
    following: int | None
    """The number of the row to go on from, unless the table has been gone through."""


class TableRows:
    """Any stored table. A row's outcome is what its marks say."""

    def __init__(self, blobs: Blobs, table: Table) -> None:
        self._blobs = blobs
        self.table = table

    async def page(self, wanted: RowFilter, first: int, limit: int, patience: float = math.inf) -> RowPage:
        """From row `first` on. After `patience` seconds it gives what it has found, which may be nothing."""
        give_up = time.monotonic() + patience
        found: list[ShownRow] = []
        async for some, following in self._search(wanted, first):
            found += some
            if len(found) > limit:
                return RowPage(found[:limit], found[limit].number)
            # It looks at `limit` rows however long that takes, so that a busy machine cuts no plain page short.
            if first + limit <= following <= len(self.table) and (time.monotonic() > give_up or not wanted):
                return RowPage(found, following)
        return RowPage(found, None)

    async def output(self, wanted: RowFilter) -> AsyncIterator[dict[str, Any]]:
        """Every wanted row as a file has it."""
        async for some, _ in self._search(wanted, 1):
            for row in some:
                for cells in row.output:
                    yield cells

    async def _search(self, wanted: RowFilter, first: int) -> AsyncIterator[tuple[list[ShownRow], int]]:
        """Gives what it finds as it goes, with the number of the first row that it has not looked at."""
        starts, text = await asyncio.to_thread(lambda: self.table.starts), wanted.text.casefold()
        pages = range(max(bisect_right(starts, first - 1) - 1, 0), len(starts) - 1)
        among = list(wanted.among)
        for at in range(0, len(pages), _PAGES_AT_ONCE):
            some = [*pages[at : at + _PAGES_AT_ONCE]]
            end = starts[some[-1] + 1]
            if among:
                near = overlap(among, [(starts[some[0]] + 1, end)])
                some = [page for page in some if overlap(near, [(starts[page] + 1, starts[page + 1])])]
            for page in await self._sift(some, wanted) if wanted else some:
                read = await self._read(page, wanted)
                found = [row for row in read if row.number >= first and (not text or row.has_text(text))]
                yield found, starts[page + 1] + 1
            yield [], end + 1
            await asyncio.sleep(0)  # Small blobs are read without a pause, in which other requests would be served.

    async def _sift(self, pages: list[int], wanted: RowFilter) -> list[int]:
        """The pages that may have a wanted row, judged without parsing them."""
        contents = await self._blobs.get_all([self.table.pages[page][0] for page in pages])
        return [
            page
            for page, content in zip(pages, contents, strict=True)
            if _may_hold(content, wanted.text)
            and wanted.code.encode() in content
            and (wanted.outcome != "failed" or content.count(b'"_success":true') != content.count(b'"_success":'))
        ]

    async def _read(self, page: int, wanted: RowFilter) -> list[ShownRow]:
        """A page's rows that have the wanted outcome."""
        found = []
        for number, item in enumerate(await asyncio.to_thread(self.table.page, page), self.table.starts[page] + 1):
            cells = rows.as_row(item)
            outcome = "failed" if rows.has_failed(item) else "succeeded" if cells.get("_success") else ""
            said = (as_text(cells.get(name)) for name in ("_error_code", "_error"))
            found.append(ShownRow(number, _unmarked(cells), outcome, next(said), next(said), [cells]))
        return [row for row in found if row.has_outcome(wanted)]


class StepRows(TableRows):
    """The rows that a step runs over, each with its call, in whatever state the step is."""

    def __init__(self, blobs: Blobs, calls: StepCalls, *, ended: bool) -> None:
        super().__init__(blobs, cast(Table, calls.source))
        self._step = cast(CallStep, calls.step)
        self._calls = calls
        self._folder = calls.folder
        self._ended = ended
        self._finished: set[str] | None = None

    async def _sift(self, pages: list[int], wanted: RowFilter) -> list[int]:
        done = await self._done_pages(pages)
        pages = [page for page in pages if page not in done or _may_count(done[page], wanted)]
        found = await asyncio.gather(*(self._may_have_text(page, done.get(page), wanted.text) for page in pages))
        return [page for page, may in zip(pages, found, strict=True) if may]

    async def _may_have_text(self, page: int, done: DonePage | None, text: str) -> bool:
        if not text or (done is None and await self._blobs.names(page_folder(self._folder, page))):
            return True
        all_kept = done and self._step.mode == "merge" and not (self._step.overwrite or done.tally.counts.dropped)
        source = [] if all_kept else [self.table.pages[page]]
        keys = [key for key, _ in (*source, *((*done.kept[0], *done.added[0]) if done else ()))]
        return any(_may_hold(content, text) for content in await self._blobs.get_all(keys))

    async def _done_pages(self, pages: list[int]) -> dict[int, DonePage]:
        if self._finished is None:
            self._finished = set(await self._blobs.names(f"{self._folder}/done"))
        keys = {page: f"{self._folder}/done/{page:07}" for page in pages if f"{page:07}" in self._finished}
        known = {key: _done[key] for key in keys.values() if key in _done}
        new = [key for key in keys.values() if key not in known]
        known |= zip(new, await self._blobs.load_all(new, DonePage.model_validate_json), strict=True)
        _done.update(known)
        return {page: known[key] for page, key in keys.items()}

    async def inside(self, entry: Entry) -> InnerEntries | None:
        if not entry.get("inline"):
            return None
        folder = page_folder(self._folder, bisect_right(self.table.starts, entry["i"]) - 1)
        return await inner_entries(self._blobs, self._calls, entry, await read_page(self._blobs, folder))

    async def _read(self, page: int, wanted: RowFilter) -> list[ShownRow]:
        journal, start = await read_page(self._blobs, page_folder(self._folder, page)), self.table.starts[page]
        judged = [self._judged(journal.entry(index)) for index in range(start, self.table.starts[page + 1])]
        for row in judged:
            if row.outcome == "running" and row.entry and row.entry.get("inline"):
                row.inner = (await inner_entries(self._blobs, self._calls, row.entry, journal)).calls()
                row.outcome = (
                    "waiting" if any(_OUTCOME_OF[each["state"]] == "waiting" for each in row.inner) else "running"
                )
        found = [row for row in judged if row.has_outcome(wanted)]
        items = await asyncio.to_thread(self.table.page, page) if found else []
        for row in found:
            item, entry = items[row.number - 1 - start], cast(Entry, row.entry)
            if "apart" in entry:
                entry = row.entry = await asyncio.to_thread(large_rows.whole, self._blobs, entry)
            kept, added = shape(self._step, [item], [entry], rows.Diverted())
            row.output = [rows.untouched(item)] if "dropped" in entry else kept + added
            if self._step.mode == "merge" and kept:
                row.cells = _unmarked(kept[0])
            else:
                row.cells = _unmarked(rows.as_row(item)) | ({self._step.id: entry["value"]} if "value" in entry else {})
        return found

    def _judged(self, entry: Entry) -> ShownRow:
        entry = entry if entry["state"] in SETTLED else entry.get("before", entry) | {"i": entry["i"]}
        state, error = entry["state"], entry.get("error", {}) if entry["state"] in SETTLED else {}
        outcome = "withheld" if entry.get("withheld") else _OUTCOME_OF[state]
        if state == "ok" and "rejected" in entry:
            outcome, error = "failed", {"code": "denied", "message": entry["rejected"]}
        elif self._ended and state in UNANSWERED:
            outcome, error = "failed", {"code": "outcome_unknown", "message": "It was sent, and no answer is recorded."}
        elif self._ended and state not in SETTLED:
            outcome = "pending"
        return ShownRow(entry["i"] + 1, {}, outcome, error.get("code", ""), error.get("message", ""), entry=entry)


def _may_count(page: DonePage, wanted: RowFilter) -> bool:
    counts = page.tally.counts
    has_code = wanted.code in ("", *counts.errors) or (counts.skipped and wanted.code in _ON_SKIPPED_ROWS)
    has_outcome = not wanted.outcome or counts.model_dump().get(wanted.outcome.replace("withheld", "skipped"))
    return bool(has_code and has_outcome and not wanted.wait)


def _may_hold(content: bytes, text: str) -> bool:
    """A cell of text is escaped in the stored JSON, and one that holds an object is shown as that JSON."""
    if not text:
        return True
    folded = content.decode().casefold()
    return any(form.casefold() in folded for form in {text, dumps(text).decode()[1:-1]})


def _unmarked(cells: dict[str, Any]) -> dict[str, Any]:
    return {name: cell for name, cell in cells.items() if name not in rows.MARKERS}
