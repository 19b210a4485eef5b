"""The journal: what became of every call, in the blob store.

A unit is the calls of one step, or of one round or turn of it. Its entries are appended in segments:

    JOURNAL/calls-UNIT-GENERATION-page-NUMBER/SEGMENT

A write is entered as `sending` before it is sent. So a `sending` entry with nothing after it is in doubt, and a row
with no entry was not sent.
"""

import asyncio
import os
import re
from collections.abc import Iterable
from typing import Any, Literal, Required, TypedDict

from chainstay.json_values import digest, dumps, loads
from chainstay.protocol.messages import Run
from chainstay.storage.blobs import Blobs

EntryState = Literal["new", "sending", "job", "asked", "doubt", "question", "ok", "failed", "skipped"]
PAGE = "-page-"
SETTLED = ("ok", "failed", "skipped")


class Entry(TypedDict, total=False):
    """The latest that is known of one call. A plain dict, since there are millions."""

    i: Required[int]
    state: Required[EntryState]
    key: str
    digest: str
    request: dict[str, Any]
    write: bool
    unsafe: bool
    """A write that must not be sent twice."""
    job: bool
    resumable: bool
    attempts: int
    due: float
    at: float
    seconds: float
    wait: str
    ask: dict[str, Any]
    decision: dict[str, Any]
    approved: str
    """The digest of the request that was approved."""
    resume: dict[str, Any]
    answer: dict[str, Any]
    once: str
    remembered: bool
    """`once` supplied the value."""
    value: Any
    error: dict[str, Any]
    ran: bool
    """The write happened, although the step could not use its result."""
    covered: bool
    """Under `first_only`, the outcome is that of another row's call."""
    partial: bool
    withheld: bool
    usage: dict[str, int]
    before: "Entry"
    """Its outcome before a retry, which stands unless the call would now differ."""
    kept: bool
    differs: bool


def generation_folder(run: Run, unit: str, generation: int) -> str:
    """Nested no deeper than it must be: on a disk, making a folder costs more than writing an entry."""
    return f"{run.journal}/calls-{digest(unit.encode())[:20]}-{generation:04}"


def generation_of(name: str) -> int | None:
    """The generation that a key within a journal belongs to, if it holds calls."""
    found = re.match(r"calls-\w+-(\d+)", name)
    return int(found[1]) if found else None


async def read_page(blobs: Blobs, folder: str, page: int, *, few: bool = False) -> dict[int, Entry]:
    segments = await blobs.get_all(await blobs.keys(f"{folder}{PAGE}{page:07}", few=few))
    return latest(entry for content in segments for entry in loads(content)["entries"])


def latest(entries: Iterable[Entry]) -> dict[int, Entry]:
    """Later entries win, but nothing replaces a success: a stalled worker may report one late."""
    found: dict[int, Entry] = {}
    for entry in entries:
        if (known := found.get(entry["i"])) is None or known["state"] != "ok":
            found[entry["i"]] = entry
    return found


class Journal:
    """Appends one attempt's entries, many to a blob."""

    def __init__(self, blobs: Blobs, folder: str, order: str, about: dict[str, Any]) -> None:
        """`order` sorts after that of every earlier attempt, whatever the workers' clocks say."""
        self.blobs = blobs
        self.folder = folder
        self._name = f"{order}-{os.urandom(4).hex()}"
        self._head = dumps(about)[:-1]
        self._pending: dict[int, list[bytes]] = {}
        self._durable = False
        self._count = 0
        self._lock = asyncio.Lock()

    def add(self, page: int, entry: Entry) -> None:
        self._pending.setdefault(page, []).append(dumps(entry))
        self._durable = self._durable or entry["state"] == "sending"

    async def flush(self) -> None:
        """Returns once everything added so far is stored."""
        async with self._lock:
            durable, self._durable = self._durable, False
            for page in list(self._pending):
                lines = self._pending[page]
                taken = len(lines)
                self._count += 1
                key = f"{self.folder}{PAGE}{page:07}/{self._name}-{self._count:07}"
                await self.blobs.put(key, b'%s,"entries":[%s]}' % (self._head, b",".join(lines)), durable=durable)
                del lines[:taken]  # Only now, so that a failed or cancelled put loses nothing.
                if not lines:
                    del self._pending[page]

    async def read(self, page: int) -> dict[int, Entry]:
        return await read_page(self.blobs, self.folder, page)
