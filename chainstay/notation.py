"""Cells such as `1.250` and `2/1/2027`, whose meaning depends on how the rest of their column is written."""

from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

Place = tuple[Any, ...]
_CONTAINERS = (dict, list)
_SCALARS = frozenset({str, int, float, bool, type(None)})


class Notation(NamedTuple):
    """How a column writes numbers and dates. None is what its file leaves open."""

    column: str
    example: str
    """Its first cell with two readings, for messages."""
    decimal: str | None
    """`.` or `,`."""
    dates: str | None
    """`dmy` or `mdy`."""
    uneven: bool
    """It has a cell such as `1,200`, which is a whole number only if the mark groups thousands."""


class Cell(str):
    """Text with two readings. It is the text as written, until something needs it as a number or a date."""

    __slots__ = ("notation",)
    notation: Notation


def cell(text: str, notation: Notation) -> Cell:
    made = Cell(text)
    made.notation = notation
    return made


def notation_of(text: Any) -> Notation | None:
    return text.notation if isinstance(text, Cell) else None


def made_from(result: Any, *sources: Any) -> Any:
    """Text that was cut or joined from a cell, as by removing a currency sign, keeps that cell's notation."""
    notation = next((each.notation for each in sources if isinstance(each, Cell)), None)
    if notation and isinstance(result, list):
        return [made_from(item, *sources) for item in result]
    return cell(result, notation) if notation and isinstance(result, str) else result


def find_cells(value: Any, place: Place = ()) -> Iterator[tuple[Place, Cell]]:
    """Each cell inside a list or an object, with the keys that lead to it."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) is Cell:
            yield (*place, key), item
        elif isinstance(item, _CONTAINERS):
            yield from find_cells(item, (*place, key))


def notations_in(value: Any) -> list[Any]:
    """What JSON loses of a value: each notation, and the places where it applies."""
    places: dict[Notation, list[Any]] = {}
    for place, text in find_cells([value]):
        places.setdefault(text.notation, []).append(place)
    return [[list(notation), found] for notation, found in places.items()]


def with_notations(value: Any, notations: list[Any]) -> Any:
    """Puts back what `notations_in` gave, in place."""
    root = [value]
    for fields, places in notations:
        notation = Notation(*fields)
        for *parents, key in places:
            holder = reduce(getitem, parents, root)
            holder[key] = cell(holder[key], notation)
    return root[0]


def may_hold_cells(row: Any) -> bool:
    """A quick test, for each row of a table."""
    return not (isinstance(row, dict) and _SCALARS.issuperset(map(type, row.values())))


def as_in(value: Any, source: Any) -> Any:
    """A value that was made from `source` by way of JSON, in which the text of each of its cells is that cell again."""
    if not may_hold_cells(source):
        return value
    cells: dict[str, Cell] = {text: text for _, text in find_cells([source])}

    def restore(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: restore(each) for key, each in item.items()}
        if isinstance(item, list):
            return [restore(each) for each in item]
        return cells.get(item, item) if type(item) is str else item

    return restore(value) if cells else value
