"""Reads each column as a whole: how it writes numbers and dates, and the type that the flow gives it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any

from chainstay.clients.tables.cells import as_text
from chainstay.clients.tables.files import FileRow, RowReader, invalid
from chainstay.errors import suggest
from chainstay.json_schema import spellings
from chainstay.notation import Notation, cell

AMOUNT = re.compile(r"\D{0,5}?(?P<number>[-+\u2212]?\d(?:[\d.,'\u2019\s]{0,40}\d)?)\D{0,5}")
"""A number, perhaps with a sign of its currency or unit."""
_DATE = re.compile(r"\s*(\d\d?)[-/. ]+(\d\d?)[-/. ]+\d{4}(?!\d)")
_TWO_READINGS = re.compile(
    r"\D{0,5}[1-9]\d{0,2}[.,](?P<thousandths>\d{3})\D{0,5}\Z"
    r"|\s*0?(?P<first>[1-9]|1[0-2])[-/. ]+0?(?!(?P=first)\D)(?:[1-9]|1[0-2])[-/. ]+\d{4}(?!\d)"
)
_SHAPES = bytes.maketrans(b"123456789,/- ", b"000000000....")
_ROWS_AT_ONCE = 100
_MOSTLY = 0.8


@dataclass
class _Evidence:
    """What one column's cells show."""

    marks: set[str] = field(default_factory=set)
    orders: set[str] = field(default_factory=set)
    filled: int = 0
    numbers: int = 0
    """Its cells that are numbers, bare or with a currency. A version such as `v1.2` is none."""
    uneven: bool = False
    example: str = ""

    def add(self, text: str) -> None:
        self.filled += 1
        if text.isdigit():
            self.numbers += 1
        elif unclear := _TWO_READINGS.match(text):
            self.example = self.example or text
            self.uneven |= unclear["thousandths"] not in (None, "000")
            self.numbers += unclear["thousandths"] is not None
        elif date := _DATE.match(text):
            first, second = int(date[1]), int(date[2])
            if min(first, second) <= 12 < max(first, second) <= 31:
                self.orders.add("dmy" if first > 12 else "mdy")
        elif (amount := AMOUNT.fullmatch(text)) and spellings.is_number(amount["number"]):
            self.numbers += text == text.upper()
            if mark := spellings.decimal_mark(amount["number"]):
                self.marks.add(mark)


def with_notations(source: RowReader, decimal: str | None, dates: str | None, *, strict: bool) -> RowReader:
    """The rows, in which each cell with two readings knows how its column is written.

    The first such cell costs a pass over the whole file. Unless `strict`, one that nothing settles stays plain text.
    """
    notations: dict[str, Notation] = {}

    def mark(row: dict[str, Any]) -> None:
        for name, value in row.items():
            if type(value) is str and (found := _TWO_READINGS.match(value)):
                if not notations:
                    notations.update(_survey(source, decimal, dates))
                notation = notations.get(name)  # None if the file has changed meanwhile.
                if notation and (strict or (notation.decimal if found["thousandths"] else notation.dates)):
                    row[name] = cell(value, notation)

    def records() -> Iterator[FileRow]:
        unread = source()
        while some := list(islice(unread, _ROWS_AT_ONCE)):
            if _may_be_unclear(some):
                for _, row, _ in some:
                    mark(row)
            yield from some

    return records


def _may_be_unclear(records: list[FileRow]) -> bool:
    """A quick test, which spares most files a look at each cell."""
    values = list(filter(None, chain.from_iterable([row.values() for _, row, _ in records])))
    try:
        text = "\n".join(values)
    except TypeError:  # Only a CSV file's cells are all text.
        text = "\n".join([value for value in values if type(value) is str])
    shape = text.encode(errors="replace").translate(_SHAPES)
    return b"0.000" in shape or b"..000" in shape


def _survey(source: RowReader, decimal: str | None, dates: str | None) -> dict[str, Notation]:
    columns: dict[str, _Evidence] = defaultdict(_Evidence)
    for _, row, _ in source():
        for name, value in row.items():
            if type(value) is str:
                columns[name].add(value)
    # A remark such as `1,2` among words says nothing about how the file writes numbers.
    marks = {mark for each in columns.values() if each.numbers >= _MOSTLY * each.filled for mark in each.marks}
    orders = {order for each in columns.values() for order in each.orders}
    return {
        name: Notation(
            name, each.example, _settled(each.marks, decimal, marks), _settled(each.orders, dates, orders), each.uneven
        )
        for name, each in columns.items()
    }


def _settled(own: set[str], given: str | None, others: set[str]) -> str | None:
    """A column's own cells come first, then the user's option, then the other columns."""
    if len(own) == 1:
        return min(own)
    return given or (min(others) if not own and len(others) == 1 else None)


def _integer(value: Any) -> int | None:
    found = spellings.integer(value) if isinstance(value, str) else value
    return int(found) if type(found) in (int, float, Decimal) and found == int(found) else None


def _number(value: Any) -> Any:
    found = spellings.number(value) if isinstance(value, str) else value
    return found if type(found) in (int, float, Decimal) else None


def _boolean(value: Any) -> bool | None:
    found = spellings.boolean(as_text(value))
    return found if isinstance(found, bool) else None


def _date(value: Any) -> str | None:
    """A time of day other than midnight is kept."""
    moment = spellings.moment(as_text(value))
    return moment.isoformat().removesuffix("T00:00:00") if moment else None


_TYPES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "string": (as_text, "text"),
    "integer": (_integer, "an integer"),
    "number": (_number, "a number"),
    "boolean": (_boolean, "true or false"),
    "date": (_date, "a date"),
}


def with_types(path: Path, records: Iterator[FileRow], types: Mapping[str, str], *, ragged: bool) -> Iterator[FileRow]:
    """Converts the named columns. When `ragged`, a column may first appear in any row."""
    kinds: dict[str, str | None] = {}
    folded = {name.strip().casefold(): kind for name, kind in types.items()}

    def check_names() -> None:
        present = {name.strip().casefold() for name in kinds}
        for name in types:
            if name.strip().casefold() not in present:
                message = f"`columns` names {name!r}, which is not here. {suggest(name, kinds, 'columns')}"
                raise invalid(path, message)

    for count, record in enumerate(records):
        line, row, _ = record
        for name in row.keys() - kinds.keys():
            # As in templates, `amount` finds `Amount`, unless another column is spelt exactly so.
            loose = all(other not in row for other in types if other.casefold() == name.casefold())
            kinds[name] = types.get(name) or (folded.get(name.strip().casefold()) if loose else None)
        if not (count or ragged):
            kinds = {name: kinds[name] for name in row}
            check_names()
        for name, value in row.items():
            if (kind := kinds[name]) and value is not None:
                row[name] = _converted(path, line, name, value, kind)
        yield record
    if kinds:
        check_names()


def _converted(path: Path, line: int, name: str, value: Any, kind: str) -> Any:
    if kind != "string" and isinstance(value, str) and not value.strip():
        return None
    convert, wanted = _TYPES[kind]
    try:
        converted = convert(value)
    except spellings.OpenColumnError as error:
        raise invalid(path, f"{error}.", line) from None
    except spellings.UnclearError as error:
        raise invalid(path, f"in the column {name!r}, {error}.", line) from None
    if converted is None:
        raise invalid(path, f"{as_text(value)[:60]!r} in the column {name!r} is not {wanted}. Correct it.", line)
    return converted
