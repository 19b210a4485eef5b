"""What every format shares: the extension, a row as it was found, and the form of an error."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from chainstay.errors import ChainstayError

FileRow = tuple[int, dict[str, Any], bool]
"""A row's line number, the row, and whether an empty line stands above it."""
RowReader = Callable[[], Iterator[FileRow]]
"""Reads a file's rows from the start, as often as it is called."""

_PLACES_SHOWN = 10
_EXTENSIONS = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".ndjson")


def check_format(path: Path) -> str:
    """The path's extension in lower case, if it is that of a table file."""
    extension = path.suffix.lower()
    if extension not in _EXTENSIONS:
        raise invalid(path, f"a table file's name ends in one of {', '.join(_EXTENSIONS)}. Use one of those formats.")
    return extension


def invalid(path: Path, message: str, line: int | None = None) -> ChainstayError:
    return ChainstayError("invalid_input", f"{path}{f', {unit_of(path)} {line}' if line else ''}: {message}")


def unit_of(path: Path) -> str:
    return "row" if path.suffix.lower() == ".xlsx" else "line"


def places(unit: str, found: Sequence[Any]) -> str:
    """Such as `rows 3, 4 and 20 more`. Empty if there are none."""
    more = f" and {len(found) - _PLACES_SHOWN:,} more" if len(found) > _PLACES_SHOWN else ""
    return f"{unit}{'s' * (len(found) > 1)} {', '.join(map(str, found[:_PLACES_SHOWN]))}{more}" if found else ""


def empty(path: Path) -> ChainstayError:
    return invalid(path, "the file is empty. Check the export that made it.")


def option(name: str, value: str = "") -> str:
    """An option as messages name it, for the command line and for a step."""
    return f"`--{name} {value}` (`{name}: {value}` on read_table)" if value else f"`--{name}` (`{name}` on read_table)"
