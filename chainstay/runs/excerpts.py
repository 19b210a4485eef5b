"""As much of a value as a page can show, without parsing the rest of a large one."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from pydantic_core import from_json

from chainstay.json_values import dumps, is_list
from chainstay.protocol.messages import Value
from chainstay.storage.values import Table, Values
from chainstay.words import counted

_PARSED_BYTES = 256 * 1024
_CHARACTERS = 6000
_FIELDS = 40


@dataclass
class Excerpt:
    fields: list[tuple[str, str]] = field(default_factory=list)
    """An object's keys, each with its value as text. Any other value is one field with no name."""
    cut: bool = False
    size: int | None = None
    """The bytes of the whole, if it is too large to have been read."""
    value: Any = None
    """The whole otherwise."""


async def read_excerpt(values: Values, packed: Value) -> Excerpt:
    if packed.blob and len(content := await values.blobs.get(packed.blob)) > _PARSED_BYTES:
        start = content[:_PARSED_BYTES].decode(errors="ignore").partition("\n")[0]
        return Excerpt(excerpt(from_json(start, allow_partial="trailing-strings")).fields, True, len(content))
    return excerpt(await values.unpack(packed))


def excerpt(value: Any) -> Excerpt:
    named = isinstance(value, dict) and bool(value)
    found = Excerpt(cut=named and len(value) > _FIELDS, value=value)
    for name, item in islice(value.items(), _FIELDS) if named else [("", value)]:
        text = start_of(item, _CHARACTERS + 1, indent=2)
        found.cut |= len(text) > _CHARACTERS
        found.fields.append((name[:200], text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}…"))
    return found


def start_of(value: Any, length: int, indent: int | None = None) -> str:
    """The first characters of text, or of anything else's JSON. A table is only described."""
    if isinstance(value, str):
        return value[:length]
    if isinstance(value, Table):
        return _described(value)
    start = value[:length] if is_list(value) else value
    return dumps(start, indent=indent, tables=_described)[: 4 * length].decode(errors="ignore")[:length]


def _described(table: Table) -> str:
    return f"(a table of {counted(len(table), 'row')})"
