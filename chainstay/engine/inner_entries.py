"""The entries of the calls inside one row's job. They share the row's page of the journal, and so its syncs."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, cast

from cachetools import LRUCache

from chainstay.engine.write_ledger import Written, written
from chainstay.protocol.record import Usage, add_counts
from chainstay.storage.blobs import Blobs
from chainstay.storage.entries import Entry
from chainstay.storage.journal import Journal, JournalPage, seal_page

KEYS_UNIT = "inline"
"""Under a `once` key a job's entries are in the key's journal, in this unit."""


@dataclass(slots=True)
class InnerEntries:
    """Each entry is known by its unit: the path of jobs and steps that leads to its call."""

    journal: Journal
    page: int
    index: int
    own: dict[str, Entry]
    """The entries made since the run was last started or retried."""
    earlier: dict[str, tuple[int, Entry]] = field(default_factory=dict)
    """The entries of the run's earlier attempts, each with its generation."""
    torn: bool = False
    """A segment cannot be read, so a call with no entry may have been sent after all."""

    def add_earlier(self, generation: int, page: JournalPage, index: int) -> None:
        """Oldest first. A write that was made stands, even if it was reported after the next attempt had begun."""
        self.torn |= page.torn
        for unit, entry in page.inner.get(index, {}).items():
            known = self.earlier.get(unit)
            is_made = known and written(known[1]) is Written.YES and not known[1].get("job")
            if not is_made or written(entry) is Written.YES:
                self.earlier[unit] = (generation, entry)

    def new(self, unit: str, flow: str, step: str) -> Entry:
        entry = Entry(i=self.index, state="new", unit=unit, of=(flow, step))
        if self.torn:
            entry["torn"] = True
        return entry

    def latest(self, unit: str) -> Entry | None:
        return self.own.get(unit) or (self.earlier[unit][1] if unit in self.earlier else None)

    def keep(self, unit: str, **fields: Any) -> None:
        """Enters something that the job must find again, and that is no call: a timer, or a piece of a conversation."""
        self.own[unit] = cast(Entry, {"i": self.index, "state": "ok", "unit": unit, **fields})
        self.record(self.own[unit])

    def record(self, entry: Entry) -> None:
        self.journal.add(self.page, entry)

    def under(self, unit: str) -> Iterator[Entry]:
        """The latest entry of the unit, and of each one inside it."""
        start = f"{unit}/"
        earlier = (entry for name, (_, entry) in self.earlier.items() if name not in self.own)
        return (each for each in (*self.own.values(), *earlier) if f"{each['unit']}/".startswith(start))

    def calls(self) -> list[Entry]:
        """The latest entry of each call, in the order in which they began."""
        latest = {unit: entry for unit, (_, entry) in self.earlier.items()} | self.own
        return [entry for entry in latest.values() if "of" in entry]

    def usage(self, unit: str) -> Usage:
        """What the calls inside it have used in this generation. A job's entry only adds up the entries in it."""
        own = (each for name, each in self.own.items() if "usage" in each and name.startswith(f"{unit}/"))
        counted = (each for each in own if not (each.get("kept") or (each.get("inline") and "shared" not in each)))
        return reduce(add_counts, (each["usage"] for each in counted), {})

    def has_write(self, unit: str) -> bool:
        return any(written(entry) is not Written.NO for entry in self.under(unit))


class EarlierPages:
    """The pages of earlier generations that a table's rows have needed lately. Reading one seals it."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._pages: LRUCache[tuple[str, int], JournalPage] = LRUCache(20)
        self._reading = asyncio.Lock()

    async def page(self, folder: str, number: int) -> JournalPage:
        async with self._reading:
            if (folder, number) not in self._pages:
                self._pages[folder, number] = await seal_page(self._blobs, folder, number)
            return self._pages[folder, number]
