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
from chainstay.clients.tables.encoding import open_text
from chainstay.clients.tables.files import FileRow, invalid
from chainstay.clients.tables.formulas import unguard

SEPARATORS = "\t;,|"  # a tie goes to the one less likely to be part of a cell

_ONE_COLUMN = "\ud800"  # a separator that decoded text never holds
_SAMPLE_CHARACTERS = 256 * 1024
_DECLARED = re.compile(r'(?:sep=([^"\r\n])|"sep=([^"\r\n])")[,;\t ]*[\r\n]', re.IGNORECASE)
_QUOTED = re.compile(rf'(?<![^{SEPARATORS}\r\n]) ?"(?:[^"]++|"")*+(?:"|\Z)')
_WEB_PAGE = re.compile(r"\s*<(?:!doctype html|html[\s>])", re.IGNORECASE)
_FENCE = re.compile(r"```+ ?\w*\s*")
_RULE = re.compile(r"\s*:?-{3,}:?\s*")
_MARKDOWN_STARTS = ("`", "-", ":", "")
_RULE_LINES = 3


def read(path: Path, encoding: str) -> Iterator[FileRow]:
    csv.field_size_limit(limits.RESULT_BYTES)
    with open_text(path, encoding) as file:
        sample = file.read(_SAMPLE_CHARACTERS)
        if _WEB_PAGE.match(sample):
            raise invalid(path, "this is a web page, not a table. Check the export or the download that made it.")
        declared = _DECLARED.match(sample)
        lines = re.split(r"[\r\n]+", _QUOTED.sub("x", sample))
        lines = [line for line in lines if line.strip() and not _FENCE.fullmatch(line)][: grid.SAMPLE_LINES]
        separator = (declared[1] or declared[2]) if declared else _separator(path, file, lines)
        header = next((line for line in lines[bool(declared) :] if separator in line), "")
        spaced = 0 < header.count(separator) == header.count(separator + " ")  # typed as "id, name, city"
        records = _records(path, file, separator, strict=True, skipinitialspace=spaced)
        if separator == "|" and header.startswith("| "):  # A Markdown table, whose cells are padded.
            records = ((line, [(cell or "").strip() or None for cell in cells]) for line, cells in records)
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


def _is_markdown(cells: list[str], line: int) -> bool:
    """A code fence, or the rule under a header, in a table that was copied from a chat or a document."""
    filled = [cell for cell in cells if cell]
    if len(filled) == 1:
        return bool(_FENCE.fullmatch(cells[0]))
    return line <= _RULE_LINES and bool(filled) and all(map(_RULE.fullmatch, filled))


def _records(path: Path, file: TextIO, separator: str, **dialect: Any) -> Iterator[tuple[int, list[Any]]]:
    file.seek(0)
    reader = csv.reader(file, delimiter=separator, **dialect)
    line = 1
    try:
        for cells in reader:
            if all(cells) and "'" not in (text := "".join(cells)) and text[:1] not in _MARKDOWN_STARTS:
                yield line, cells  # As most lines are, with no look at each cell.
            elif cells and cells[0][:1] in _MARKDOWN_STARTS and _is_markdown(cells, line):
                if cells[0].startswith("`"):
                    yield line, []  # What follows a closing fence is set apart, as by an empty line.
            else:
                yield line, [(unguard(cell) if cell[0] == "'" else cell) if cell else None for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            message = f"a cell is over {limits.RESULT_BYTES // limits.MB} MB. Look for a quote that is never closed."
        else:
            message = 'a quoted cell is not closed where it ends. Close the quote, and write a quote inside it as "".'
        raise invalid(path, message, line) from None
