"""Writes rows to a table file, which appears whole or not at all."""

import codecs
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

from chainstay.clients.tables import excel
from chainstay.clients.tables.cells import as_text
from chainstay.clients.tables.delimited import SEPARATORS
from chainstay.clients.tables.files import check_format, invalid
from chainstay.clients.tables.formulas import guard
from chainstay.exact_json import encode

# Every separator is quoted, not only the file's own, so that no reader that guesses splits a cell at one.
_NEEDS_QUOTES = re.compile(rf'[{SEPARATORS}"\r\n]')


def write_rows(path: Path, rows: Iterable[dict[str, Any]], columns: Sequence[str]) -> int:
    """Writes the given columns of each row, and returns the number of rows."""
    extension = check_format(path)
    try:
        with replacing(path) as file:
            if extension == ".xlsx":
                return excel.write(path, file, rows, columns)
            if extension in (".csv", ".tsv"):
                return _delimited(path, file, rows, columns, "," if extension == ".csv" else "\t")
            lines = (encode({name: row[name] for name in columns if name in row}).encode() for row in rows)
            return _json(file, lines) if extension == ".json" else _json_lines(file, lines)
    except OSError as error:
        raise invalid(path, f"cannot be written ({error.strerror or error}). Check the path and the disk.") from None
    except ValueError as error:
        raise invalid(path, f"a value cannot be written ({error}). Correct the step that made it.") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name[:40]}.{secrets.token_hex(6)}.tmp")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)  # a private file stays private
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _delimited(
    path: Path, file: BinaryIO, rows: Iterable[dict[str, Any]], columns: Sequence[str], separator: str
) -> int:
    def line(values: Iterable[Any]) -> bytes:
        return ((separator.join(map(_field, values)) or '""') + "\r\n").encode()

    header = line(columns) if columns else b""
    is_ascii = header.isascii()
    count = 0
    # Excel needs a byte-order mark to read UTF-8, and many other programs trip on one, so ASCII goes without.
    # Which it is, is known only at the end.
    with TemporaryFile(dir=path.resolve().parent) as body:
        for row in rows:
            data = line(map(row.get, columns))
            is_ascii = is_ascii and data.isascii()
            body.write(data)
            count += 1
        file.write(header if is_ascii else codecs.BOM_UTF8 + header)
        body.seek(0)
        shutil.copyfileobj(body, file)
    return count


def _field(value: Any) -> str:
    text = guard(as_text(value))
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _json(file: BinaryIO, lines: Iterable[bytes]) -> int:
    count = 0
    file.write(b"[")
    for count, line in enumerate(lines, 1):
        file.write((b"\n" if count == 1 else b",\n") + line)
    file.write(b"\n]\n")
    return count


def _json_lines(file: BinaryIO, lines: Iterable[bytes]) -> int:
    count = 0
    for line in lines:
        file.write(line + b"\n")
        count += 1
    if not count:
        file.write(b"\n")  # A file with nothing in it is read as a failed export.
    return count
