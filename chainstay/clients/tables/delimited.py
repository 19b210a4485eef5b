"""Reads CSV and TSV, whichever separator they were saved with."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from chainstay import limits
from chainstay.clients.tables import grid
from chainstay.clients.tables.files import invalid, open_text
from chainstay.clients.tables.formulas import unguard

SEPARATORS = "\t;,|"  # a tie goes to the one less likely to be part of a cell

_ONE_COLUMN = "\ud800"  # a separator that decoded text never holds
_SAMPLE_CHARACTERS = 256 * 1024
_DECLARED = re.compile(r'(?:sep=([^"\r\n])|"sep=([^"\r\n])")[,;\t ]*[\r\n]', re.IGNORECASE)
_QUOTED = re.compile(rf'(?<![^{SEPARATORS}\r\n]) ?"(?:[^"]++|"")*+(?:"|\Z)')


def read(path: Path) -> Iterator[dict[str, Any]]:
    csv.field_size_limit(limits.RESULT_BYTES)
    with open_text(path) as file:
        sample = file.read(_SAMPLE_CHARACTERS)
        declared = _DECLARED.match(sample)
        lines = [line for line in re.split(r"[\r\n]+", _QUOTED.sub("x", sample)) if line.strip()][: grid.SAMPLE_LINES]
        separator = (declared[1] or declared[2]) if declared else _separator(path, file, lines)
        header = next((line for line in lines[bool(declared) :] if separator in line), "")
        spaced = 0 < header.count(separator) == header.count(separator + " ")  # typed as "id, name, city"
        records = _records(path, file, separator, strict=True, skipinitialspace=spaced)
        yield from grid.rows(path, grid.filled_lines(islice(records, bool(declared), None)))


def _separator(path: Path, file: TextIO, lines: list[str]) -> str:
    def agreement(separator: str) -> int:
        return max(Counter(line.count(separator) for line in lines if separator in line).values(), default=0)

    ranked = sorted(filter(agreement, SEPARATORS), key=agreement, reverse=True)
    if not ranked:
        return _ONE_COLUMN
    if ranked[0] in lines[0]:
        return ranked[0]
    start = list(islice(grid.filled_lines(_records(path, file, ranked[0])), grid.SAMPLE_LINES))
    if start and grid.header_position(path, start):
        return ranked[0]
    return next((separator for separator in ranked if separator in lines[0]), _ONE_COLUMN)


def _records(path: Path, file: TextIO, separator: str, **dialect: Any) -> Iterator[tuple[int, list[Any]]]:
    file.seek(0)
    reader = csv.reader(file, delimiter=separator, **dialect)
    line = 1
    try:
        for cells in reader:
            yield line, [(unguard(cell) if cell[0] == "'" else cell) if cell else None for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            message = f"a cell is over {limits.RESULT_BYTES // limits.MB} MB. Look for a quote that is never closed."
        else:
            message = 'a quoted cell is not closed where it ends. Close the quote, and write a quote inside it as "".'
        raise invalid(path, message, line) from None
