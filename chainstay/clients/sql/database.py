"""A database in memory that reaches nothing outside, with the query's tables in it.

The query reads each table through a view. The rows behind it have numbered columns, and two flags that it cannot see.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain, product
from typing import Any
from zlib import crc32

import duckdb
from duckdb.sqltypes import DuckDBPyType

from chainstay.clients.sql.column_types import ColumnType, Origins, are_plain, quoted
from chainstay.clients.sql.query import Query
from chainstay.errors import ChainstayError
from chainstay.flow.rows import MARKERS, as_row, has_failed
from chainstay.flow.table_pages import decode
from chainstay.json_values import dumps

RESULT = '"#result"'
_SETTINGS: dict[str, Any] = {
    "threads": 1,  # With more, the order of rows and the last digits of sums would vary.
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",  # Spilt rows would lie outside the store's encryption.
}
_CLOCKS = ("now", "get_current_timestamp", "transaction_timestamp")
_LOAD_BYTES = 2 * 1024 * 1024
_FETCH_ROWS = 5000
_CASTS = {"interval": "::VARCHAR", "date": "::VARCHAR", "float": "::VARCHAR::DOUBLE"}
"""Python would make days of months, a date of `infinity`, and a long fraction of a short one."""
_MISSING_COLUMN = re.compile(r'(?:column|column named|Referenced table) "(.*)"', re.IGNORECASE)


@dataclass
class LoadedTable:
    """A table in the database."""

    name: str
    types: dict[str, ColumnType]
    count: int = 0
    failed: list[int] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    """Columns that the query reads, and that only other data would have had."""

    @property
    def stored(self) -> str:
        return quoted(f"#rows of {self.name}")

    def column(self, name: str) -> str:
        return f"c{list(self.types).index(name)}"


class Database:
    def __init__(self, memory: int) -> None:
        self.connection = duckdb.connect(config=_SETTINGS | {"memory_limit": f"{memory}B"})
        self.connection.execute(
            "SET ieee_floating_point_ops = false; SET disabled_filesystems = 'LocalFileSystem';"
            "SET lock_configuration = true"
        )
        self.origins = Origins()
        self.tables: list[LoadedTable] = []
        self.renamed: dict[str, str] = {}
        """The real names of the columns that SQL could not tell apart."""
        self.lists: set[str] = set()
        """A column of only nulls fits any type except a list, so it becomes one if it has such a name."""
        self._enums = 0

    def set_params(self, pages: list[bytes]) -> list[str]:
        """DuckDB's own binding would make texts of a mixed list, and add to objects the keys that they lack."""
        if pages == [b"[{}]"]:
            return []
        table = self._store("#params", [], pages)
        for name in table.types:
            self.connection.execute(f"SET VARIABLE {quoted(name)} = (SELECT {table.column(name)} FROM {table.stored})")
        return list(table.types)

    def load(self, name: str, columns: list[str], pages: list[bytes]) -> None:
        """It empties `pages` as it goes."""
        self.tables.append(table := self._store(name, columns, pages))
        self._create_view(table)

    def run(self, query: Query) -> None:
        """Leaves the answer in the table `RESULT`."""
        now = datetime.fromtimestamp(query.now, UTC).isoformat()
        self.connection.execute(";".join(f"CREATE MACRO {name}() AS TIMESTAMPTZ '{now}'" for name in _CLOCKS))
        error = self._try(query)
        while error:
            error = self._with_missing_column(query, error)

    def select(self, query: Query, into: str) -> None:
        self.connection.execute(f"SELECT setseed({crc32(query.seed.encode()) / 2**32})").fetchall()
        self.connection.execute(f"CREATE OR REPLACE TABLE {into} AS {query.text}")

    def columns(self, source: str) -> dict[str, DuckDBPyType]:
        """Of a table or a subquery."""
        return {name: kind for name, kind, *_ in self.connection.execute(f"FROM {source} LIMIT 0").description}

    def fetch(self, source: str) -> Iterator[tuple[Any, ...]]:
        """The connection can do nothing else until the last row has been read."""
        casts = (f"#{number}{_CASTS.get(kind.id, '')}" for number, kind in enumerate(self.columns(source).values(), 1))
        self.connection.execute(f"SELECT {', '.join(casts)} FROM {source}")
        while rows := self.connection.fetchmany(_FETCH_ROWS):
            yield from rows

    def _store(self, name: str, columns: list[str], pages: list[bytes]) -> LoadedTable:
        table = LoadedTable(name, {column: ColumnType(column, self.origins) for column in columns})
        only_objects = self._learn_types(table, pages)
        types = {name: each.settle(self._create_enum) for name, each in table.types.items()}
        numbered = [f"c{number} {written}" for number, written in enumerate(types.values())]
        flags = ["failed BOOLEAN DEFAULT false", "suspect BOOLEAN DEFAULT false"]
        self.connection.execute(f"CREATE TABLE {table.stored} ({', '.join(numbered + flags)})")
        if not types:
            self.connection.execute(f"INSERT INTO {table.stored} (failed) SELECT false FROM range({table.count})")
            return table
        as_stored = only_objects and are_plain(types) and not any(each.encode for each in table.types.values())
        structure = dumps([types if as_stored else {f"c{n}": each for n, each in enumerate(types.values())}]).decode()
        insert = f"INSERT INTO {table.stored} SELECT row.*, false, false FROM (SELECT unnest(from_json($1, $2)) AS row)"
        for group in _groups(pages):
            lists = (page.partition(b"\n")[0] if as_stored else _rewritten(page, table.types) for page in group)
            self.connection.execute(insert, [(b"[%b]" % b",".join(each[1:-1] for each in lists)).decode(), structure])
        if table.failed:
            flag = f"UPDATE {table.stored} SET failed = true WHERE rowid IN (SELECT unnest($1::JSON::BIGINT[]))"
            self.connection.execute(flag, [dumps(table.failed).decode()])
        return table

    def _learn_types(self, table: LoadedTable, pages: list[bytes]) -> bool:
        """Says whether every item is a row already."""
        only_objects = True
        for page in pages:
            rows = items = _decoded(page)
            if set(map(type, items)) != {dict} or b'"$bytes"' in page:
                rows = list(map(as_row, items))
                only_objects &= rows == items
            for name in dict.fromkeys(chain.from_iterable(rows)):
                if name not in table.types:
                    table.types[name] = ColumnType(name, self.origins)
                values = [row.get(name) for row in rows]
                if name != "_success":
                    table.types[name].see(values)
                elif values.count(True) < len(values):
                    table.failed += [table.count + at for at, row in enumerate(rows) if has_failed(row)]
            table.count += len(rows)
        if "_success" in table.types:
            table.types["_success"].see([""])  # Any spelling fits text, and the query reads the flag in its place.
        mixed = {name: each for name, each in table.types.items() if each.has_mixed()}
        for page in pages if mixed else ():
            rows = list(map(as_row, decode(page)))
            for name, each in mixed.items():
                each.see_mixed([row.get(name) for row in rows])
        return only_objects

    def _create_enum(self, values: list[str]) -> str:
        self._enums += 1
        create = f"CREATE TYPE mixed_{self._enums} AS ENUM (SELECT unnest(from_json($1, '[\"VARCHAR\"]')))"
        self.connection.execute(create, [dumps(values).decode()])
        return f"mixed_{self._enums}"

    def _create_view(self, table: LoadedTable) -> None:
        spellings = Counter(name.lower() for name in table.types)
        shown = []
        for number, name in enumerate(table.types):
            alias = name
            if spellings[name.lower()] > 1 or not are_plain([name]):
                alias = f"{name.replace(chr(0), '')}#{number + 1}"
                self.renamed[alias] = name
            value = f"c{number}" if table.types[name].kinds else self._nulls(name)
            shown.append(f"{'NOT failed' if name == '_success' else value} AS {quoted(alias)}")
        shown += [f"{'true' if name == '_success' else self._nulls(name)} AS {quoted(name)}" for name in table.added]
        columns = ", ".join(shown) or 'NULL AS "#nothing"'
        self.connection.execute(f"CREATE OR REPLACE VIEW {quoted(table.name)} AS SELECT {columns} FROM {table.stored}")

    def _nulls(self, name: str) -> str:
        return 'NULL::"NULL"[]' if name.lower() in self.lists else "NULL"

    def _try(self, query: Query) -> duckdb.BinderException | None:
        try:
            self.select(query, RESULT)
        except duckdb.BinderException as error:
            return error
        return None

    def _with_missing_column(self, query: Query, error: duckdb.BinderException) -> duckdb.BinderException | None:
        """A query must also work on the day that a table is empty, or that none of its rows has failed.

        Adds the column that `error` is about and gives the next error, or else raises this one.
        """
        said = str(error).partition("\n")[0]
        for name, table in product(_MISSING_COLUMN.findall(said), self.tables):
            known = {each.lower() for each in (*table.types, *table.added)}
            if name.lower() not in known and (name in MARKERS or not table.count):
                table.added.append(name)
                self._create_view(table)
                if str(following := self._try(query)).partition("\n")[0] != said:
                    return following
                table.added.pop()
                self._create_view(table)
        raise error


def _decoded(page: bytes) -> Any:
    try:
        return decode(page)
    except ValueError:
        raise ChainstayError("storage", "A page of the query's tables is damaged. Restore the blob store.") from None


def _groups(pages: list[bytes]) -> Iterator[list[bytes]]:
    """Takes the pages from the list, a few at a time, since each statement has a fixed cost."""
    pages.reverse()
    while pages:
        group, size = [], 0
        while pages and size < _LOAD_BYTES:
            group.append(pages.pop())
            size += len(group[-1])
        yield group


def _rewritten(page: bytes, types: dict[str, ColumnType]) -> bytes:
    columns = {name: (f"c{number}", each.encode) for number, (name, each) in enumerate(types.items())}

    def cells(row: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in row.items():
            key, encode = columns[name]
            yield key, encode(value) if encode and value is not None else value

    return dumps([dict(cells(as_row(item))) for item in decode(page)])
