"""JSON values as flows see them: how they print, and how a key or a dot path is looked up."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from hashlib import sha256
from typing import Any

from pydantic_core import from_json, to_json

from chainstay import exact_json
from chainstay.errors import ChainstayError, suggest

MISSING: Any = object()
_NOT_LISTS = (str, int, float, dict, type(None))  # Ruled out first, since a test against `Sequence` is slow.


class Row(dict[str, Any]):
    """A row that knows its table's columns, so that a cell it lacks is empty instead of misspelt."""

    __slots__ = ("columns",)
    columns: Sequence[str]


def like(original: dict[str, Any], items: dict[str, Any]) -> dict[str, Any]:
    """A changed copy of an object, which is still a row of its table if the original was."""
    if not isinstance(original, Row):
        return items
    row = Row(items)
    row.columns = original.columns
    return row


def dumps(value: Any, *, indent: int | None = None, tables: Callable[[Any], Any] = list) -> bytes:
    """Compact JSON. A table is written as what `tables` makes of it: by default the list of its rows."""
    content = to_json(value, indent=indent, fallback=tables, inf_nan_mode="null")
    if not exact_json.may_be_quoted(content):
        return content
    tagged = exact_json.tagged
    content = to_json(tagged(value), indent=indent, fallback=lambda each: tagged(tables(each)), inf_nan_mode="null")
    return exact_json.untag_json(content)


def dumps_flat(row: dict[str, Any]) -> bytes:
    """As `dumps`, but quicker, for a row that is known to hold no `Decimal`, list or object."""
    return to_json(row, inf_nan_mode="null")


def loads(text: str | bytes) -> Any:
    return exact_json.quickly(_loads, text.encode() if isinstance(text, str) else text)


def _loads(content: bytes) -> Any:
    value = from_json(content, allow_inf_nan=False)
    return exact_json.decode(content.decode()) if exact_json.may_be_rounded(content) else value


def without_tables(value: Any) -> Any:
    """The value with each table as the list of its rows. Blocks."""
    if isinstance(value, dict):
        return {key: without_tables(item) for key, item in value.items()}
    return [without_tables(item) for item in value] if is_list(value) else value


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
    names = {type(None): "null", bool: "true or false", **dict.fromkeys((int, float, Decimal), "a number")}
    return "text" if isinstance(value, str) else names.get(type(value)) or ("a list" if is_list(value) else "an object")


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
