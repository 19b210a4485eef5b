"""Reads a table file as rows of JSON values."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from chainstay import exact_json
from chainstay.clients.tables import delimited, excel
from chainstay.clients.tables.columns import with_notations, with_types
from chainstay.clients.tables.encoding import encoding_note, find_encoding, open_text
from chainstay.clients.tables.files import FileRow, check_format, empty, invalid
from chainstay.clients.tables.totals import data_records

_SPACE = re.compile(r"[ \t\r\n]*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read_rows(
    path: Path,
    sheet: str | None = None,
    *,
    encoding: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    totals: str | None = None,
    hidden: str | None = None,
    columns: Mapping[str, str] | None = None,
    note: Callable[[str], None] = lambda text: None,
) -> Iterator[dict[str, Any]]:
    """The file's rows, in order. A fault in the file is raised when the reading reaches it.

    `note` is told what the user should know of the reading, such as that a total was left out.
    """
    extension = check_format(path)
    if sheet is not None and extension != ".xlsx":
        raise invalid(path, "only an .xlsx file has sheets. Leave the sheet out.")
    is_sheet = extension in (".csv", ".tsv", ".xlsx")
    try:
        if extension == ".xlsx":
            source = excel.read(path, sheet, hidden, note)
        else:
            taken = find_encoding(path, encoding)
            if not encoding and (said := encoding_note(path, taken)):
                note(said)
            read = delimited.read if is_sheet else _json if extension == ".json" else _json_lines
            source = partial(read, path, taken)
        source = with_notations(source, decimal, dates, strict=is_sheet)
        records = data_records(path, source, totals, note) if is_sheet else source()
        for _, row, _ in with_types(path, records, columns, ragged=not is_sheet) if columns else records:
            yield row
    except OSError as error:
        raise invalid(path, f"cannot be read ({error.strerror or error}). Check the path.") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} appears twice")
    return result


_decode = exact_json.decoder(_object).raw_decode


def _row(text: str, start: int) -> tuple[dict[str, Any], int]:
    """The row whose JSON begins at `start`, and where it ends."""
    try:
        item, end = _decode(text, start)
        if _SURROGATE.search(text, start, end):
            exact_json.encode(item).encode()
    except json.JSONDecodeError:
        raise
    except UnicodeEncodeError:
        raise json.JSONDecodeError("a \\u escape is only half of a character", text, start) from None
    except (ValueError, RecursionError) as error:
        raise json.JSONDecodeError(str(error), text, start) from None
    return item if isinstance(item, dict) else {"value": item}, end


def _skip_space(text: str, start: int) -> int:
    match = _SPACE.match(text, start)
    return match.end() if match else start


def _json(path: Path, encoding: str) -> Iterator[FileRow]:
    with open_text(path, encoding) as file:
        text = file.read()
    at = _skip_space(text, 0)
    if at == len(text):
        raise empty(path)
    if not text.startswith("[", at):
        message = 'expected a list of rows, such as [{"id": 1}]. For one object on each line, name the file .jsonl.'
        raise invalid(path, message, text.count("\n", 0, at) + 1)
    # Item by item, so that a refused value has a line.
    try:
        at = _skip_space(text, at + 1)
        more = not text.startswith("]", at)
        line, counted = 1, 0
        while more:
            line, counted = line + text.count("\n", counted, at), at
            row, at = _row(text, at)
            yield line, row, False
            at = _skip_space(text, at)
            if more := text.startswith(",", at):
                at = _skip_space(text, at + 1)
        if text[at:].rstrip() != "]":
            raise json.JSONDecodeError("Expecting ',' or a ']' that ends the file", text, at)
    except json.JSONDecodeError as error:
        raise invalid(path, f"not valid JSON ({error.msg}). Correct it.", error.lineno) from None


def _json_lines(path: Path, encoding: str) -> Iterator[FileRow]:
    number = 0
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if not (text := line.strip()):
                continue
            try:
                row, end = _row(text, 0)
                if end < len(text):
                    raise json.JSONDecodeError("Extra data", text, end)
            except json.JSONDecodeError as error:
                raise invalid(path, f"not valid JSON ({error.msg}). Put one whole row on each line.", number) from None
            yield number, row, False
    if not number:
        raise empty(path)
