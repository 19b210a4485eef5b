"""What has been spent, and what is set aside, under one `max_cost`. Every worker of a run sees the same.

Each change stores the whole as the next of a series of numbered blobs, which is created only if its number is free.
So of two workers that want the last dollar, one finds that the other has taken it.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from chainstay.json_values import dumps
from chainstay.protocol.record import Message
from chainstay.storage.blobs import Blobs

T = TypeVar("T")


class Hold(Message):
    """Nanodollars that are set aside for a request, or for the message batches of a step."""

    amount: int = 0
    paid: int = 0
    """What those of the step's message batches that have ended came to."""
    call: str = ""
    generation: int = 0
    until: float = 0
    """After this, nobody is waiting for the answer any more."""


class Seen(Message):
    """What a step's replies so far say about its next."""

    output_tokens: int = 0
    """Of the longest."""
    added_tokens: int = 0
    """The most input that was billed beyond what was sent, as when a gateway adds a prompt of its own."""


class Spending(Message):
    """In nanodollars."""

    paid: int = 0
    lost: int = 0
    """The most that the requests which got no whole answer can have cost."""
    holds: dict[str, Hold] = {}
    seen: dict[str, Seen] = {}
    stopped_in: int | None = None
    """The generation in which the cap was reached."""

    @property
    def all_paid(self) -> int:
        return self.paid + sum(hold.paid for hold in self.holds.values())

    @property
    def committed(self) -> int:
        return self.all_paid + self.lost + sum(hold.amount for hold in self.holds.values())

    def include(self, recorded: int) -> None:
        """For a cap that was added at a retry, and so has not seen all that the run's record has."""
        self.paid += max(recorded - self.all_paid, 0)


@dataclass
class _Change:
    apply: Callable[[Spending], Any]
    result: Any = None
    stored: bool = False


class SpendingLog:
    """One process's access to the series."""

    def __init__(self, blobs: Blobs, folder: str) -> None:
        self._blobs = blobs
        self._folder = folder
        self._length: int | None = None
        self._latest = Spending()
        self._pending: list[_Change] = []
        self._lock = asyncio.Lock()

    async def update(self, apply: Callable[[Spending], T]) -> T:
        """Stores what `apply` changes, and gives its result. It may be applied again to what it has changed."""
        self._pending.append(change := _Change(apply))
        async with self._lock:
            while not change.stored:
                await self._store_pending()
        return cast(T, change.result)

    async def _store_pending(self) -> None:
        """Changes that come together share one blob."""
        number = await self._catch_up()
        changes, spending = self._pending[:], self._latest.model_copy(deep=True)
        for change in changes:
            change.result = change.apply(spending)
        if spending != self._latest:
            if not await self._blobs.create(self._key(number), dumps(spending.model_dump(exclude_defaults=True))):
                return
            self._latest, self._length = spending, number + 1
        for change in changes:
            change.stored = True
        del self._pending[: len(changes)]

    async def _catch_up(self) -> int:
        known = self._length or 0
        length = known
        if self._length is None:
            length = max(map(int, await self._blobs.names(self._folder)), default=-1) + 1
        while await self._blobs.exists(self._key(length)):
            length += 1
        if length > known:
            self._latest = await self._blobs.load(self._key(length - 1), Spending.model_validate_json)
        self._length = length
        return length

    def _key(self, number: int) -> str:
        return f"{self._folder}/{number:09}"
