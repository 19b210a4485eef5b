"""The journal: what became of every call, in the blob store.

A unit is the calls of one step, or of one round or turn of it. Each page of its rows has a series of segments:

    JOURNAL/calls-UNIT-GENERATION-page-NUMBER/s0000000, s0000001, ...

A write is entered as `sending` before it is sent. So a `sending` entry with nothing after it is in doubt, and a row
with no entry was not sent.

A segment is created only if its number is still free. So an attempt can enter a write only if it has read everything
that was entered before, and of two attempts at one page, the slower one is fenced out.
"""

import asyncio
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from chainstay.json_values import digest, dumps, loads
from chainstay.protocol.batch import JournalMark
from chainstay.protocol.messages import Run
from chainstay.storage.blobs import Blobs, LostBlobError
from chainstay.storage.entries import SETTLED, Entry

PAGE = "-page-"
_NUMBERED = "s"
"""Format 1 named its segments by digits alone, so they sort before these."""


class FencedError(Exception):
    """Another attempt has written to the journal, so this one must send nothing more."""


class SealedError(Exception):
    """A retry has taken these calls over, so nothing more may be sent in this generation."""


class LostEntriesError(LostBlobError):
    """The journal is shorter than it was, so it no longer says which writes were made."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def generation_folder(run: Run, unit: str, generation: int) -> str:
    """Nested no deeper than it must be: on a disk, making a folder costs more than writing an entry."""
    return f"{run.journal}/calls-{digest(unit.encode())[:20]}-{generation:04}"


def generation_of(name: str) -> int | None:
    """The generation that a key within a journal belongs to, if it holds calls."""
    found = re.match(r"calls-\w+-(\d+)", name)
    return int(found[1]) if found else None


def page_folder(folder: str, page: int) -> str:
    return f"{folder}{PAGE}{page:07}"


def segment_key(folder: str, page: int, number: int) -> str:
    return f"{page_folder(folder, page)}/{_NUMBERED}{number:07}"


def lost_entries(blobs: Blobs, key: str) -> LostEntriesError:
    return LostEntriesError(
        key,
        f"The blob store {blobs.location} has lost entries that this run made ({key} is missing), as when an older "
        "backup is restored. Nothing more was sent, since it could repeat a write. Restore the newest copy of the "
        "store and `retry`, or check the servers and start a new run for what is left.",
    )


@dataclass
class JournalPage:
    """What the segments of one page say."""

    entries: dict[int, Entry] = field(default_factory=dict)
    inner: dict[int, dict[str, Entry]] = field(default_factory=dict)
    """For each row whose job runs inline, the entries of the calls inside it, by their units."""
    about: dict[str, Any] = field(default_factory=dict)
    """The flow, the step, whether it has a table, and the time."""
    length: int = 0
    sealed: bool = False
    torn: bool = False
    """A segment cannot be read, so a row with no entry may have been sent after all."""

    def entry(self, index: int) -> Entry:
        return self.entries.get(index) or (
            Entry(i=index, state="new", torn=True) if self.torn else Entry(i=index, state="new")
        )

    def every_entry(self) -> Iterator[Entry]:
        """Row by row, each followed by the calls inside it."""
        for index in sorted(self.entries.keys() | self.inner.keys()):
            yield from filter(None, [self.entries.get(index), *self.inner.get(index, {}).values()])

    def add(self, content: bytes) -> None:
        try:
            segment = loads(content)
        except ValueError:
            self.torn = True
            for entry in self.every_entry():
                if entry["state"] not in SETTLED:
                    entry["torn"] = True
            return
        self.sealed |= "sealed" in segment
        for entry in segment.pop("entries"):
            self.about = segment
            # Later entries win, but nothing replaces a success: a stalled worker may report one late.
            holder, name = (
                (self.inner.setdefault(entry["i"], {}), entry["unit"])
                if "unit" in entry
                else (self.entries, entry["i"])
            )
            if (known := holder.get(name)) is None or known["state"] != "ok":
                holder[name] = entry


async def read_page(blobs: Blobs, folder: str, *, at_least: int = 0) -> JournalPage:
    """Reads a page's folder. It raises if the page is known to have had `at_least` segments, and has not."""
    names = await blobs.names(folder)
    page = JournalPage()
    for name, content in zip(names, await blobs.get_all([f"{folder}/{name}" for name in names]), strict=True):
        if name.startswith(_NUMBERED):
            number = int(name.removeprefix(_NUMBERED))
            if page.length < min(number, at_least):
                break
            if page.length < number:
                page.add(b"")
            page.length = number + 1
        page.add(content)
    if page.length < at_least:
        raise lost_entries(blobs, f"{folder}/{_NUMBERED}{page.length:07}")
    return page


async def seal_page(blobs: Blobs, folder: str, number: int, *, at_least: int = 0) -> JournalPage:
    """Reads an earlier generation's page, and fences out any worker that may still be at it."""
    while not (page := await read_page(blobs, page_folder(folder, number), at_least=at_least)).sealed:
        if await blobs.create(segment_key(folder, number, page.length), dumps({"sealed": True, "entries": []})):
            break
    return page


async def check_mark(blobs: Blobs, mark: JournalMark) -> None:
    """Raises if the store has less of a unit's journal than it once had."""
    for page, length in mark.lengths.items():
        await read_page(blobs, page_folder(mark.folder, page), at_least=length)
    if mark.done:
        check_done(blobs, mark, [*map(int, await blobs.names(f"{mark.folder}/done"))])


def check_done(blobs: Blobs, mark: JournalMark, done: Collection[int]) -> None:
    if len(done) < mark.done:
        missing = next(page for page in count() if page not in done and page not in mark.lengths)
        raise lost_entries(blobs, f"{mark.folder}/done/{missing:07}")


class Journal:
    """Appends one attempt's entries to a unit's pages, many to a segment."""

    def __init__(
        self, blobs: Blobs, folder: str, about: dict[str, Any], mark: JournalMark, witness: str | None
    ) -> None:
        self.blobs = blobs
        self.folder = folder
        self.mark = mark.model_copy(update={"folder": folder, "lengths": dict(mark.lengths)})
        self.fenced = False
        self.has_added = False
        self._witnesses = {key for key in (witness, mark.newest) if key}
        self.about = about | {"by": os.urandom(6).hex()}
        self._lengths: dict[int, int] = {}
        self._pending: dict[int, list[tuple[bytes, bool, bool]]] = {}
        """For each page, its entries as JSON, with whether each must be synced and whether it may be reported late."""
        self._flushing: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()

    async def open(self, number: int) -> JournalPage:
        """Reads a page, which must come before adding to it."""
        await self.flush()
        page = await read_page(self.blobs, page_folder(self.folder, number), at_least=self.mark.lengths.get(number, 0))
        if page.sealed:
            raise SealedError
        # Moving on without reading would hide another attempt from the entries that this one already holds.
        self._lengths.setdefault(number, page.length)
        return page

    def add(self, page: int, entry: Entry) -> None:
        self.has_added = True
        only_read = entry.get("write") is False and not entry.get("job") and "unit" not in entry
        # Inside an inline job only a write may be reported late. Anything else would fork another attempt's walk.
        late = entry["state"] == "ok" and "inline" not in entry and ("unit" not in entry or entry.get("unsafe", False))
        self._pending.setdefault(page, []).append((dumps(entry), not only_read, late))

    async def flush(self) -> None:
        """Returns once everything added so far is stored. Callers that come together share one segment."""
        if self._pending or self._lock.locked():
            # A task of its own, since a caller that is cancelled must not leave it unknown which number is next.
            self._flushing = self._flushing or asyncio.create_task(self._flush())
            await asyncio.shield(self._flushing)

    async def commit(self) -> None:
        """As `flush`, and raises unless this attempt may go on sending."""
        await self.flush()
        if self.fenced:
            raise FencedError

    async def create(self, name: str, content: bytes) -> bool:
        """Stores something of the unit's other than entries, unless another attempt has."""
        await self.commit()
        created = await self.blobs.create(f"{self.folder}/{name}", content)
        await self._synced(f"{self.folder}/{name}")
        return created

    def length(self, page: int) -> int:
        """How many of a page's segments are known to be on disk."""
        return self.mark.lengths.get(page, 0)

    def page_done(self, page: int) -> None:
        self.mark.lengths.pop(page, None)
        self.mark.done += 1

    async def _flush(self) -> None:
        async with self._lock:
            self._flushing = None
            for page in list(self._pending):
                taken = self._pending[page][:]
                await self._append(page, taken)
                del self._pending[page][: len(taken)]  # Only now, so that a failed put loses nothing.
                if not self._pending[page]:
                    del self._pending[page]

    async def _append(self, page: int, entries: list[tuple[bytes, bool, bool]]) -> None:
        sync = any(must_sync for _, must_sync, _ in entries)
        # An attempt that is fenced out still reports its successes, which settle the doubts that it left.
        while lines := [line for line, _, success in entries if success or not self.fenced]:
            head = dumps(self.about | ({"late": True} if self.fenced else {}))[:-1]
            content = b'%s,"entries":[%s]}' % (head, b",".join(lines))
            key = segment_key(self.folder, page, self._lengths[page])
            # A put whose answer was lost, and that the store's client sent again, finds its own segment.
            other = content if await self.blobs.create(key, content, sync=sync) else await self.blobs.get(key)
            self._lengths[page] += 1
            if other == content:
                if sync:
                    await self._synced(key)
                    self.mark.lengths[page] = self._lengths[page]
                return
            self.fenced |= not _is_late(other)

    async def _synced(self, key: str) -> None:
        """Checks that the store still has what came before this blob, which then becomes the witness."""
        for witness in self._witnesses:
            if not await self.blobs.exists(witness):
                raise lost_entries(self.blobs, witness)
        self._witnesses, self.mark.newest = {key}, key


def _is_late(content: bytes) -> bool:
    try:
        return "late" in loads(content)
    except ValueError:
        return False
