"""The bytes of a table's pages: a JSON list, then a line of notations if any of its cells has two readings."""

from collections.abc import Iterable, Iterator
from typing import Any

from chainstay.json_values import dumps, dumps_flat, loads
from chainstay.notation import may_hold_cells, notations_in, with_notations

PAGE_ROWS = 500
PAGE_BYTES = 2 * 1024 * 1024


def encode_pages(rows: Iterable[Any], columns: dict[str, Any]) -> Iterator[tuple[bytes, int]]:
    """Each page, and how many rows it holds. `columns` gains a key for each column that is met."""
    page: list[bytes] = []
    with_cells: dict[int, Any] = {}
    size = 0

    def finished() -> tuple[bytes, int]:
        return b"[%s]%s" % (b",".join(page), notations_line(with_cells)), len(page)

    for row in rows:
        if isinstance(row, dict):
            columns.update(row)
        if may_hold_cells(row):
            with_cells[len(page)] = row
            page.append(dumps(row))
        else:
            page.append(dumps_flat(row))
        size += len(page[-1])
        if len(page) == PAGE_ROWS or size > PAGE_BYTES:
            yield finished()
            page, with_cells, size = [], {}, 0
    if page:
        yield finished()


def notations_line(value: Any) -> bytes:
    """What follows a value's JSON if it has cells with two readings: each notation, and where it applies."""
    return b"\n" + dumps(found) if (found := notations_in(value)) else b""


def decode(content: bytes) -> Any:
    data, _, notations = content.partition(b"\n")
    return with_notations(loads(data), loads(notations) if notations else [])
