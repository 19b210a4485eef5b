"""Makes `concurrency` bound a step's running MCP tasks: each takes up one of the lanes in which rows are called."""

import heapq

from chainstay.engine.batch_context import BatchContext
from chainstay.engine.table_row import TableRow
from chainstay.protocol.interrupts import BatchOverError
from chainstay.storage.entries import Entry

_SHORT_WAIT = 2.0
"""A longer wait for the next poll is left to the workflow."""
_PERSONS_TURN = 10.0
"""A run shows its waits only between passes, so polls make way for them."""


class TaskLanes:
    """The rows of one pass whose tasks are between polls. For each, one lane rests."""

    def __init__(self, shared: BatchContext, lanes: int) -> None:
        self._shared = shared
        self._lanes = lanes
        self._rows: list[tuple[float, int, TableRow]] = []
        self._resting = 0
        self.wake_at = 0.0
        """Set once the pass has left the next poll to the workflow."""

    def __bool__(self) -> bool:
        return bool(self._rows)

    @property
    def has_room(self) -> bool:
        """Whether the lane that asks may start another call."""
        return len(self._rows) <= self._resting

    def needs_room(self, entry: Entry) -> bool:
        decided = entry["state"] != "question" and entry.get("wait") in self._shared.batch.decisions
        return entry["state"] == "new" or decided

    def add(self, row: TableRow) -> None:
        heapq.heappush(self._rows, (row.entry.get("due", 0), row.entry["i"], row))

    def take_due(self) -> TableRow | None:
        if self._rows and self._shared.is_over:
            raise BatchOverError
        return heapq.heappop(self._rows)[2] if self._rows and self._rows[0][0] <= self._shared.now() else None

    async def rest(self, *, person_waits: bool) -> bool:
        """False if the lane should end. A person hears of a question only once the pass has."""
        self._resting += 1
        if not self._rows:
            return False
        delay = self._rows[0][0] - self._shared.now()
        if self._resting == self._lanes and (person_waits or delay > _SHORT_WAIT or self.wake_at):
            self.wake_at = self._shared.now() + max(delay, _PERSONS_TURN * person_waits)
            return False
        await self._shared.idle(max(delay, 0))
        self._resting -= 1
        return True
