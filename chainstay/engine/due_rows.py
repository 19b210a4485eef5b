"""The rows that one pass comes back to shortly: those that back off, and those whose inline job sleeps."""

import heapq

from chainstay.engine.table_row import TableRow


class DueRows:
    """Rows that back off show that a server is in trouble, so only they keep new rows from starting."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._rows: list[tuple[float, int, bool, TableRow]] = []
        self._new_rows_turn = False
        self.asleep = 0

    def __bool__(self) -> bool:
        return bool(self._rows)

    @property
    def has_room(self) -> bool:
        return len(self._rows) - self.asleep < self._room

    @property
    def first_due(self) -> float:
        return self._rows[0][0]

    def add(self, row: TableRow) -> None:
        asleep = row.entry.get("asleep", False)
        self.asleep += asleep
        heapq.heappush(self._rows, (row.entry.get("due", 0), row.entry["i"], asleep, row))

    def take(self, now: float, *, new_row_waits: bool) -> TableRow | None:
        """Rows that poll may always be due, so they take turns with new ones."""
        self._new_rows_turn = bool(self.asleep) and not self._new_rows_turn
        if self.first_due > now or (new_row_waits and self._new_rows_turn):
            return None
        _, _, asleep, row = heapq.heappop(self._rows)
        self.asleep -= asleep
        return row
