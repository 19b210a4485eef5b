"""A row on its way through a step, and what it waits for if its job is parked."""

from dataclasses import dataclass, field
from typing import Any

from chainstay.engine.inner_entries import InnerEntries
from chainstay.json_values import MISSING
from chainstay.protocol.record import Wait
from chainstay.storage.entries import Entry
from chainstay.storage.once_keys import KeyRecord


@dataclass(slots=True)
class Parked:
    """What an inline job waits for."""

    due: float = 0
    entries: list[Entry] = field(default_factory=list)
    """Its calls that wait for a person."""
    waits: list[Wait] = field(default_factory=list)
    """What the tables inside the job wait for."""
    event: str = ""
    has_task: bool = False
    backs_off: bool = False
    for_key: bool = False
    """It waits for another row of the table to give up a `once` key."""

    @property
    def is_timed(self) -> bool:
        """It waits for nothing but time."""
        return bool(self.due) and not (self.entries or self.waits or self.event or self.for_key)

    def add(self, other: "Parked") -> None:
        self.due = min(filter(None, (self.due, other.due)), default=0)
        self.entries += other.entries
        self.waits += other.waits
        self.event = self.event or other.event
        self.has_task |= other.has_task
        self.backs_off |= other.backs_off
        self.for_key |= other.for_key


@dataclass(slots=True)
class TableRow:
    """A row, and the entry of its call. A single call is a table of one row, which has no item."""

    page: int
    entry: Entry
    item: Any = MISSING
    key: KeyRecord | None = None
    """What its `once` key held when it was last read."""
    ready: bool = False
    """Under `rows_per_call`, it has passed the gate and waits for its chunk to be sent."""
    inner: dict[str, Entry] = field(default_factory=dict)
    """The entries of the calls inside its inline job."""
    torn: bool = False
    """Part of the journal for its page cannot be read, so its entry may be out of date."""
    parked: Parked | None = None
    scope: dict[str, Any] | None = None
    """For a call inside an inline job, what its templates see."""
    inside: InnerEntries | None = None
    """For such a call, the entries of that job."""
