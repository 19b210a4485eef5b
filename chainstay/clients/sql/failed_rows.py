"""Keeps failed rows from becoming writes by passing through a query.

Nothing in a result says which rows it came from. So the query is run again without the failed rows, and a row that
does not then come out the same is marked. That holds for any query, whatever it selects, joins or groups.
"""

from collections import Counter
from contextlib import suppress
from itertools import permutations
from typing import Any

import duckdb

from chainstay.clients.sql.database import RESULT, Database, LoadedTable
from chainstay.clients.sql.query import Query
from chainstay.clients.sql.statement import Statement
from chainstay.flow.rows import MARKERS, Cells, has_failed
from chainstay.words import counted

_ERROR = ("_error", "_error_code", "_error_step")
_OTHER_RESULT = '"#other result"'


class FailedRows:
    """Marks the rows of the result that is in the database. It changes the tables, so that result comes first."""

    def __init__(self, database: Database, query: Query, statement: Statement) -> None:
        self._database = database
        self._execute = database.connection.execute
        self._tables = [table for table in database.tables if table.failed]
        self.any = bool(self._tables)
        self._errors = _Errors(database, self._tables)
        self._marked = 0
        self._unaffected: Counter[int] = Counter()
        if not self.any:
            return
        for table, later in permutations(database.tables, 2):
            self._find_earlier_copies(table, later)
        filled = self._with_filled_numbers(query) if statement.aggregates() else None
        for table in database.tables:
            self._execute(f"DELETE FROM {table.stored} WHERE failed OR suspect")
        self._unaffected = self._count_rows(query)
        if filled is not None:
            self._unaffected &= filled

    def mark(self, row: Cells, values: tuple[Any, ...], markers: list[tuple[str, Any]]) -> None:
        """`values` is the row as fetched. `markers` are those that the query selected, of which a join has several."""
        failed = False
        if self.any:
            self._unaffected[key := hash(repr(values))] -= 1
            failed = self._unaffected[key] < 0
        own: list[Cells] = [{}]
        for name, value in markers:
            if name in own[-1]:
                own.append({})
            own[-1][name] = value
        failed = failed or any(map(has_failed, own))
        if self.any or any("_success" in each for each in own):
            row["_success"] = not failed
        for each in sorted(own, key=_is_in_doubt):
            row |= {name: value for name, value in each.items() if value is not None and name != "_success"}
        if failed and self.any:
            self._marked += 1
            if not all(name in row for name in _ERROR):
                row |= {name: value for name, value in self._errors.behind(row).items() if name not in row}

    def notes(self) -> list[str]:
        if not self._marked:
            return []
        failed = ", ".join(f"{len(table.failed):,} in {table.name}" for table in self._tables)
        return [
            f"Marked as failed: {counted(self._marked, 'row')} that failed rows went into ({failed}). "
            "To leave those out, filter on `_success`."
        ]

    def _count_rows(self, query: Query) -> Counter[int]:
        self._database.select(query, _OTHER_RESULT)
        return Counter(map(hash, map(repr, self._database.fetch(_OTHER_RESULT))))

    def _find_earlier_copies(self, table: LoadedTable, later: LoadedTable) -> None:
        """A row whose lookup failed is also in the table that was looked up, where it must not pass for "not found"."""
        names = [name for name in table.types if name not in MARKERS]
        if later.failed and names and set(names) <= later.types.keys():
            ours, theirs = (f"[{', '.join(f'{each.column(n)}::TEXT' for n in names)}]::TEXT" for each in (table, later))
            only_failed = f"SELECT {theirs} FROM {later.stored} GROUP BY ALL HAVING bool_and(failed)"
            self._execute(f"UPDATE {table.stored} SET suspect = true WHERE {ours} IN ({only_failed})")

    def _with_filled_numbers(self, query: Query) -> Counter[int] | None:
        """A sum skips an empty cell, so it is the same without the row, and yet lacks what the row's call would add."""
        with suppress(duckdb.DataError, duckdb.InvalidInputException):  # The made-up numbers do not suit the query.
            for table in self._tables:
                for column in (table.column(name) for name, each in table.types.items() if each.is_number):
                    unused = f"(SELECT greatest(max({column}), 0) + 1 FROM {table.stored})"
                    self._execute(f"UPDATE {table.stored} SET {column} = {unused} WHERE failed AND {column} IS NULL")
            return self._count_rows(query)
        return None


class _Errors:
    """Finds the error for a marked row that did not bring its own: that of the failed row which it most resembles."""

    def __init__(self, database: Database, tables: list[LoadedTable]) -> None:
        self._by_cell: dict[tuple[str, str], list[Cells]] = {}
        self._all: list[Cells] = []
        selected = database.columns(RESULT) if tables else {}
        for table in tables:
            names = [name for name in table.types if name in _ERROR or (name in selected and name != "_success")]
            columns = ", ".join(["true", *map(table.column, names)])
            for _, *values in database.fetch(f"(SELECT {columns} FROM {table.stored} WHERE failed)"):
                cells = {name: value for name, value in zip(names, values, strict=True) if value is not None}
                error = {name: str(cells[name]) for name in _ERROR if name in cells}
                for same in (self._all, *(self._by_cell.setdefault((n, str(v)), []) for n, v in cells.items())):
                    same.append(error)
                    if _is_in_doubt(error):  # Another failure must not hide a write that may have happened.
                        same[0] = error

    def behind(self, row: Cells) -> Cells:
        alike = [self._by_cell.get((name, str(value))) for name, value in row.items()]
        return min(filter(None, alike), key=len, default=self._all)[0]


def _is_in_doubt(markers: Cells) -> bool:
    return markers.get("_error_code") == "outcome_unknown"
