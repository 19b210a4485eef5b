"""JSON values as flows see them: how they print, and how a key or a dot path is looked up."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from pydantic_core import from_json, to_json

from chainstay.errors import ChainstayError, suggest

MISSING: Any = object()
_NOT_LISTS = (str, int, float, dict, type(None))  # Ruled out first, since a test against `Sequence` is slow.


class Row(dict[str, Any]):
    """A row that knows its table's columns, so that a cell it lacks is empty instead of misspelt."""

    __slots__ = ("columns",)
    columns: Sequence[str]


def dumps(value: Any) -> bytes:
    """Compact JSON. A table is written as the list of its rows."""
    return to_json(value, fallback=list, inf_nan_mode="null")


def loads(text: str | bytes) -> Any:
    return from_json(text, allow_inf_nan=False)


def digest(content: bytes) -> str:
    return sha256(content).hexdigest()[:32]


def as_text(value: Any) -> str:
    """Null prints as nothing, and anything but text prints as JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else dumps(value).decode()


def shorten(value: Any, length: int = 200) -> str:
    text = as_text(value)
    return text if len(text) <= length else f"{text[:length]}… ({len(text):,} characters in all)"


def is_list(value: Any) -> bool:
    """True of lists and of tables."""
    return not isinstance(value, _NOT_LISTS) and isinstance(value, Sequence)


def kind_of(value: Any) -> str:
    names = {type(None): "null", str: "text", bool: "true or false", int: "a number", float: "a number"}
    return names.get(type(value)) or ("a list" if is_list(value) else "an object")


def lookup(value: Any, key: Any) -> Any:
    """The item under a key or an index, or MISSING."""
    if isinstance(value, dict):
        found = value.get(key, MISSING)
        return _column(value, key) if found is MISSING and isinstance(value, Row) else found
    if isinstance(key, int) and isinstance(value, Sequence) and -len(value) <= key < len(value):
        return value[key]
    return MISSING


def _column(row: Row, key: Any) -> Any:
    if key in row.columns:
        return None
    wanted = str(key).strip().casefold()
    matches = [name for name in row.columns if name.strip().casefold() == wanted]
    return row.get(matches[0]) if len(matches) == 1 else MISSING


def explain_missing(value: Any, key: Any) -> str:
    if isinstance(value, Row):
        return f"there is no column {key!r}. {suggest(key, value.columns, 'columns')}"
    if isinstance(value, dict):
        return f"there is no key {key!r}. {suggest(key, value, 'keys')}"
    found = f"a list of {len(value)}" if is_list(value) else kind_of(value)
    return f"{key!r} cannot be looked up in {found}."


def follow(value: Any, path: str, field: str) -> Any:
    """The value at a dot path. `field` names the setting that gave the path."""
    for part in filter(None, path.split(".")):
        key = int(part) if is_list(value) and part.removeprefix("-").isdecimal() else part
        found = lookup(value, key)
        if found is MISSING:
            raise ChainstayError(
                "template", f"`{field}: {path}` does not fit the result: {explain_missing(value, key)}"
            )
        value = found
    return value
