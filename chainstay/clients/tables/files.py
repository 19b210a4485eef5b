"""What every format shares: the extension, the text encoding and the form of an error."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from chainstay.errors import ChainstayError

_EXTENSIONS = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".ndjson")
_SAMPLE_BYTES = 64 * 1024
_UTF16 = ((rb"\xff\xfe|\xfe\xff", "utf-16"), (rb"([^\0]\0){2}", "utf-16-le"), (rb"(\0[^\0]){2}", "utf-16-be"))
# A mark, accents or quotes in UTF-8. Read as Windows-1252 for the sake of one stray byte, they would be garbled.
_SURELY_UTF8 = re.compile(rb"\xef\xbb\xbf|(?:\xc3|\xe2\x80)[\x80-\xbf]")


def check_format(path: Path) -> str:
    """The path's extension in lower case, if it is that of a table file."""
    extension = path.suffix.lower()
    if extension not in _EXTENSIONS:
        raise invalid(path, f"a table file's name ends in one of {', '.join(_EXTENSIONS)}. Use one of those formats.")
    return extension


def invalid(path: Path, message: str, line: int | None = None) -> ChainstayError:
    unit = "row" if path.suffix.lower() == ".xlsx" else "line"
    return ChainstayError("invalid_input", f"{path}{f', {unit} {line}' if line else ''}: {message}")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    encoding = _encoding(path)
    try:
        with path.open(encoding=encoding, newline="") as file:
            yield file
    except UnicodeDecodeError:
        with path.open(encoding=encoding, errors="replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), None)
        raise invalid(path, "the text is damaged, or mixes encodings. Save the file as UTF-8.", line) from None


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
        if sample.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise invalid(path, "this is a workbook or an archive, not text. Save it as .xlsx or as CSV.")
        if wide := next((name for start, name in _UTF16 if re.match(start, sample)), None):
            return wide
        # The first accented letter may be anywhere, and only it tells the other encodings apart.
        while sample and sample.isascii():
            sample = file.read(_SAMPLE_BYTES)
        sample += file.readline(_SAMPLE_BYTES * 256)  # so as not to end inside a character
    if not sample or _SURELY_UTF8.search(sample):
        return "utf-8-sig"

    from charset_normalizer import from_bytes

    matches = from_bytes(sample, cp_isolation=["utf_8", "cp1252"], threshold=100, preemptive_behaviour=False)
    # Valid UTF-8 is UTF-8, however unlike a language the cells look.
    match = next((each for each in matches if each.encoding == "utf_8"), matches.best())
    if match is None:
        raise invalid(path, "this is not text in UTF-8, UTF-16 or Windows-1252. Save the file as UTF-8.")
    return match.encoding
