"""Tables and large values, which live in the blob store and travel as handles."""

import asyncio
import threading
from bisect import bisect_right
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from chainstay import exact_json
from chainstay.clients import memory
from chainstay.flow.table_pages import decode, encode_pages, notations_line
from chainstay.json_values import Row, digest, dumps, loads
from chainstay.notation import find_cells
from chainstay.protocol.messages import Value
from chainstay.storage.blobs import Blobs
from chainstay.storage.once_keys import JOBS

INLINE_BYTES = 8 * 1024
PAGES_AT_ONCE = 16
_MOST_REMEMBERED = 10_000
_storing = [threading.Lock() for _ in range(1024)]

Page = tuple[str, int]
"""A page's key, and how many rows it holds."""


class Table(Sequence[Any]):
    """Reads like a list, a page at a time. Reading blocks, so do it in a thread."""

    def __init__(self, blobs: Blobs, key: str, count: int) -> None:
        self._blobs = blobs
        self.key = key
        self._count = count
        self._last: tuple[int, list[Any]] = (-1, [])

    @cached_property
    def _manifest(self) -> Any:
        return self._blobs.load_blocking(self.key)

    @property
    def pages(self) -> list[Page]:
        return self._manifest["pages"]  # type: ignore[no-any-return]

    @property
    def columns(self) -> list[str]:
        return self._manifest["columns"]  # type: ignore[no-any-return]

    @cached_property
    def starts(self) -> list[int]:
        """The index of each page's first row."""
        return [0, *accumulate(count for _, count in self.pages)]

    def handle(self) -> dict[str, Any]:
        return {"$table": self.key, "rows": self._count}

    def page(self, number: int) -> list[Any]:
        items = self._blobs.load_blocking(self.pages[number][0], decode)
        rows = [Row(item) if isinstance(item, dict) else item for item in items]
        columns = self.columns
        for row in rows:
            if isinstance(row, Row):
                row.columns = columns
        return rows

    async def raw_pages(self) -> AsyncIterator[bytes]:
        """The pages as they are stored, for a process that parses them itself."""
        keys = [key for key, _ in await asyncio.to_thread(getattr, self, "pages")]
        for start in range(0, len(keys), PAGES_AT_ONCE):
            for content in await asyncio.gather(*map(self._blobs.get, keys[start : start + PAGES_AT_ONCE])):
                yield content

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        for number in range(len(self.pages)):
            yield from self.page(number)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(self._count)[index]]
        index = range(self._count)[index]
        number = bisect_right(self.starts, index) - 1
        last = self._last
        if last[0] != number:
            last = self._last = (number, self.page(number))
        return last[1][index - self.starts[number]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Table) and len(other) == len(self) and list(self) == list(other)

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> list[Any]:
        return [*other, *self]


class Values:
    """Stores values under one run's journal."""

    def __init__(self, blobs: Blobs, journal: str) -> None:
        self.blobs = blobs
        self._journal = journal
        self._stored: set[str] = set()

    async def pack(self, value: Any) -> Value:
        content, tables = await memory.compute(serialise, value)
        # Temporal's payloads would round a long number, and have no room for a cell's notation.
        if len(content) <= INLINE_BYTES and exact_json.tag_json(content) == content and not any(find_cells([value])):
            return Value(data=loads(content), tables=tables)
        blob = await asyncio.to_thread(lambda: self.store(content + notations_line(value)))
        return Value(blob=blob, tables=tables, weight=memory.weight_of(content) * (len(content) > memory.LARGE_BYTES))

    async def unpack(self, value: Value) -> Any:
        def read() -> Any:
            data = self._load(value.blob) if value.blob else value.data
            return self._with_tables(data, value.tables) if value.tables else data

        return await memory.loaded(value.weight, read) if value.blob else read()

    async def unpack_into(self, scope: dict[str, Any], stored: dict[str, Value]) -> None:
        """`steps.ID` goes under `steps`."""
        for name, value in stored.items():
            holder = scope["steps"] if name.startswith("steps.") else scope
            holder[name.removeprefix("steps.")] = await self.unpack(value)

    async def table(self, rows: Iterable[Any]) -> Table:
        """Stores rows as they come, so that a table of any length takes the memory of one page."""
        # A journal that belongs to a `once` key outlasts the run whose table it is given.
        if isinstance(rows, Table) and (rows.key.startswith(f"{JOBS}/") or not self._journal.startswith(f"{JOBS}/")):
            return rows
        return await asyncio.to_thread(lambda: self.join([self.write_pages(rows)]))

    def write_pages(self, rows: Iterable[Any]) -> tuple[list[Page], list[str]]:
        """Stores rows, and gives their pages and columns. Blocks."""
        columns: dict[str, Any] = {}
        pages = [(self.store(content), count) for content, count in encode_pages(rows, columns)]
        return pages, list(columns)

    async def table_of_pages(self, pages: AsyncIterable[tuple[bytes, int]], columns: Iterable[str]) -> Table:
        """Stores pages that another process has encoded. `columns` is read after the last."""
        stored: list[Page] = []
        waiting: dict[str, bytes] = {}

        async def flush() -> None:
            await asyncio.gather(*(self.blobs.put(key, content) for key, content in waiting.items()))
            waiting.clear()

        async for content, count in pages:
            stored.append((self._key(content), count))
            waiting[stored[-1][0]] = content
            if len(waiting) == PAGES_AT_ONCE:
                await flush()
        await flush()
        return await asyncio.to_thread(self.join, [(stored, list(columns))])

    def join(self, parts: Iterable[tuple[list[Page], list[str]]]) -> Table:
        """One table from runs of pages. Blocks."""
        pages: list[Page] = []
        columns: dict[str, None] = {}
        for more_pages, more_columns in parts:
            pages += more_pages
            columns |= dict.fromkeys(more_columns)
        key = self.store(dumps({"pages": pages, "columns": list(columns)}))
        return Table(self.blobs, key, sum(count for _, count in pages))

    def _key(self, content: bytes) -> str:
        return f"{self._journal}/values/{digest(content)}"

    def store(self, content: bytes, key: str | None = None) -> str:
        """Blocks. Rows often bring the same content at once, and some S3 servers hang on such writes to one key."""
        key = key or self._key(content)
        with _storing[hash(key) % len(_storing)]:
            if not self.has_stored(key):
                self.blobs.put_blocking(key, content)
                if len(self._stored) >= _MOST_REMEMBERED:
                    self._stored.clear()
                self._stored.add(key)
        return key

    def has_stored(self, key: str) -> bool:
        return key in self._stored

    def _load(self, key: str) -> Any:
        return self.blobs.load_blocking(key, decode)

    def _with_tables(self, data: Any, tables: list[str]) -> Any:
        if isinstance(data, list):
            return [self._with_tables(item, tables) for item in data]
        if not isinstance(data, dict):
            return data
        if data.get("$table") in tables:
            return Table(self.blobs, data["$table"], data["rows"])
        return {key: self._with_tables(item, tables) for key, item in data.items()}


def serialise(value: Any) -> tuple[bytes, list[str]]:
    """JSON in which each table is a handle, and those tables' keys."""
    tables: list[str] = []

    def handle(table: Any) -> dict[str, Any]:
        if not isinstance(table, Table):
            raise TypeError(f"a {type(table).__name__} is not JSON")
        tables.append(table.key)
        return table.handle()

    return dumps(value, tables=handle), list(dict.fromkeys(tables))
