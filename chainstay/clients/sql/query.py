"""What the worker asks of DuckDB's process."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple, Self

from chainstay import limits
from chainstay.errors import ChainstayError
from chainstay.flow.table_pages import encode_pages

OUT_OF_MEMORY = 3
"""The exit status of a child that has passed its limit."""


class Query(NamedTuple):
    """A SELECT, and all besides its tables that its answer depends on."""

    text: str
    seed: str
    """Fixes `random()` and samples."""
    now: float


class InputTable(NamedTuple):
    """A table to be read once. `columns` matters when it has no rows."""

    columns: list[str]
    pages: AsyncIterator[bytes]

    @classmethod
    def of(cls, rows: Iterable[Any]) -> Self:
        async def pages() -> AsyncIterator[bytes]:
            for content, _ in await asyncio.to_thread(list, encode_pages(rows, {})):
                yield content

        return cls([], pages())


def frame(kind: bytes, content: bytes = b"") -> bytes:
    """A message between the two processes."""
    return b"%b %d\n%b" % (kind, len(content), content)


def out_of_memory(limit: int) -> ChainstayError:
    return ChainstayError(
        "too_large",
        f"The query, its tables and its result need more than {limit // limits.MB:,} MB of memory. "
        "Check its joins, or give it fewer rows or columns.",
    )
