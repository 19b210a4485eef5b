"""Turns the lines of a CSV file or a sheet into rows: finds the header, and names the cells."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from chainstay.clients.tables.files import FileRow, empty, invalid

SAMPLE_LINES = 50

_EMAIL = re.compile(r"[^@\s]+@[^@\s]+\.\w+")
_VALUE = re.compile(rf"[-+$€£]?\d[\d.,:/ T-]*%?|https?://\S+|{_EMAIL.pattern}")
_YEAR = re.compile(r"(?:19|20)\d\d")


@dataclass(slots=True)
class Line:
    """A line that is not empty. An empty cell is None."""

    number: int
    cells: list[Any]
    after_gap: bool

    def filled(self) -> dict[int, str]:
        return {at: str(cell) for at, cell in enumerate(self.cells) if not _blank(cell)}


def filled_lines(records: Iterable[tuple[int, list[Any]]]) -> Iterator[Line]:
    after_gap = False
    for number, cells in records:
        if (cells and not _blank(cells[0])) or not all(map(_blank, cells)):
            yield Line(number, cells, after_gap)
            after_gap = False
        else:
            after_gap = True


def rows(path: Path, lines: Iterator[Line]) -> Iterator[FileRow]:
    sample = list(islice(lines, SAMPLE_LINES))
    if not sample:
        raise empty(path)
    start = header_position(path, sample)
    header = sample[start]
    names = _names(path, header)
    width = len(names)
    unnamed = [(at, name) for at, name in enumerate(names) if _blank(header.cells[at])]
    if _spans_two_lines(*sample[start:]):
        raise invalid(path, "the header seems to take two lines. Keep one, which names every column.", header.number)
    unused = [name for at, name in unnamed if all(at not in line.filled() for line in sample[start:])]
    for line in chain(sample[start + 1 :], lines):
        cells = line.cells
        if cells == header.cells and width > 1:  # Exports that were joined, or printed page by page.
            continue
        if len(cells) < width:
            cells = cells + [None] * (width - len(cells))
        elif len(cells) > width and not all(map(_blank, cells[width:])):
            message = (
                f"there are {len(cells)} cells, but the header on line {header.number} has {width}. "
                "Put quotes round a cell that holds the separator, or name the extra column."
            )
            raise invalid(path, message, line.number)
        row = dict(zip(names, cells))  # noqa: B905  (the keyword would cost a tenth of the reading)
        for name in unused:
            if _blank(row[name]):
                del row[name]
        yield line.number, row, line.after_gap


def header_position(path: Path, sample: list[Line]) -> int:
    """Which of the first lines is the header. Those above it are a title, and are narrower than the table."""
    filled = [line.filled() for line in sample]
    extents = [max(cells) + 1 for cells in filled]
    usual = Counter(reversed(extents)).most_common(1)[0][0]
    named = [at for at in range(1, len(sample[:10])) if len(filled[at]) > 1 and _are_names(list(filled[at].values()))]
    for at in named:
        if sample[at].after_gap and max(extents[:at]) < extents[at] >= usual:
            return at
    for at in named[:1]:
        if all(len(cells) == 1 for cells in filled[:at]) and extents[0] < extents[at]:
            set_apart = any(line.after_gap for line in sample[1 : at + 1]) or len(sample[0].cells) > 1
            if set_apart or _under_bare_title(path, sample, at):
                return at
    return 0


def _under_bare_title(path: Path, sample: list[Line], at: int) -> bool:
    """Tells a title that touches the header from the header of one column whose cells hold the separator."""
    header, below = sample[at], sample[at + 1 :]
    if any(_VALUE.fullmatch(cell) for line in below for cell in line.filled().values() if len(line.cells) > 1):
        return True
    if any(len(line.cells) == 1 for line in below) or all(cell[0] == " " for cell in [*header.filled().values()][1:]):
        return False
    if " " in sample[0].cells[0].strip() and below:
        return True
    message = (
        "this could be a title, or the header of a single column. "
        "Put an empty line under a title, or quotes round each cell of a single column."
    )
    raise invalid(path, message, sample[0].number)


def _spans_two_lines(header: Line, second: Line | None = None, *below: Line) -> bool:
    """Whether the header has gaps that the next line fills with names, above a column of numbers or dates."""
    if not second or not below:
        return False
    names = second.filled()
    data = [line.filled() for line in below]
    return (
        bool(names.keys() - header.filled().keys())
        and _are_names(list(names.values()))
        and any(all(_VALUE.fullmatch(cells.get(at, "")) for cells in data) for at in names)
    )


def _are_names(cells: list[str]) -> bool:
    values = [cell for cell in cells if _VALUE.fullmatch(cell.strip())]
    return len(values) < len(cells) and all(map(_YEAR.fullmatch, values))


def _names(path: Path, header: Line) -> list[str]:
    given = {at: cell.strip() for at, cell in header.filled().items()}
    first = given.get(0, "")
    value = first if _VALUE.fullmatch(first) and not _YEAR.fullmatch(first) else None
    if value := value or next(filter(_EMAIL.fullmatch, given.values()), None):
        message = f"{value[:60]!r} looks like data, not a column's name. Add a header that names the columns."
        raise invalid(path, message, header.number)
    name, count = Counter(given.values()).most_common(1)[0]
    if count > 1:
        raise invalid(path, f"{count} columns are named {name!r}. Give each its own name.", header.number)
    taken = set(given.values())
    return [given.get(at) or _spare_name(at, taken) for at in range(len(header.cells))]


def _spare_name(at: int, taken: set[str]) -> str:
    name = f"column_{at + 1}"
    while name in taken:
        name += "_"
    return name


def _blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
