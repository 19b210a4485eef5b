"""A query's result as rows of JSON values."""

import math
import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from datetime import date, time
from decimal import Decimal
from typing import Any

from duckdb.sqltypes import DuckDBPyType

from chainstay import binary, exact_json
from chainstay.clients.sql.column_types import EXACT_IN_DOUBLE, LAYOUT, MIXED, Origins
from chainstay.clients.sql.database import RESULT, Database
from chainstay.clients.sql.failed_rows import FailedRows
from chainstay.errors import ChainstayError
from chainstay.flow.rows import MARKERS, Cells
from chainstay.json_values import as_text, loads, shorten

Convert = Callable[[Any], Any]
_MARKER = re.compile(rf"({'|'.join(MARKERS)})(?:_\d+)*")
"""DuckDB numbers a name that a join repeats."""
_AS_THEY_ARE = re.compile(r"boolean|null|u?(tinyint|smallint|integer|bigint|hugeint)")


def result_rows(database: Database, failed: FailedRows) -> tuple[list[str], Iterator[Cells]]:
    """The result's columns, and its rows with their marks."""
    result = database.columns(RESULT)
    names = [database.renamed.get(name, name) for name in result]
    converters = _Converters(database.origins)
    changed = [
        (name, each) for name, kind in zip(names, result.values(), strict=True) if (each := converters.of(kind, name))
    ]
    markers = {name: found[1] for name in names if (found := _MARKER.fullmatch(name))}
    unwanted = [name for name in result if re.fullmatch(rf"({LAYOUT}|#nothing)(_\d+)*", name)]

    def rows() -> Iterator[Cells]:
        for values in database.fetch(RESULT):
            row = dict(zip(names, values, strict=True))
            for name, convert in changed:
                if (value := row[name]) is not None:
                    row[name] = convert(value)
            for name in unwanted:
                del row[name]
            if markers or failed.any:
                failed.mark(row, values, [(marker, row.pop(name)) for name, marker in markers.items()])
            yield row

    return list(dict.fromkeys(markers.get(name, name) for name in names if name not in unwanted)), rows()


class _Converters:
    """Undoes what `column_types` did, and gives SQL's other types a form in JSON."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._layouts = list(origins.layouts)
        self._all_cells = {text: text for cells in origins.cells.values() for text in cells.values()}

    def of(self, kind: DuckDBPyType, name: str) -> Convert | None:
        """For the values, other than null, of a column or a field. None if they need no change."""
        if _AS_THEY_ARE.fullmatch(kind.id):
            return None
        if kind.id == "varchar":
            return (lambda text: self._any(_parsed(text))) if str(kind) == "JSON" else self._text(name)
        if kind.id in ("decimal", "double", "float"):
            return self._number(name)
        if kind.id == "bignum":
            return int
        parts: dict[str, Any] = dict(kind.children) if kind.id in ("enum", "union", "list", "array", "struct") else {}
        if kind.id == "enum" and (tag := parts["values"][-1]).startswith(MIXED):
            others, text = self._origins.mixed[int(tag.removeprefix(MIXED))], self._text(name) or str
            return lambda value: others[value] if value in others else text(value)
        if kind.id == "union" and "#json" in parts:
            text = self._text(name) or str
            return lambda value: loads(value) if isinstance(value, bytes) else text(value)
        if kind.id in ("list", "array"):
            each = self.of(parts["child"], name)
            return lambda items: [each(item) if each and item is not None else item for item in items]
        return self._object(parts) if kind.id == "struct" else self._any

    def _text(self, name: str) -> Convert | None:
        """A column that has kept its name gets back only its own cells."""
        cells = self._origins.cells.get(name.lower(), self._all_cells)
        return (lambda text: cells.get(text, text)) if cells else None

    def _number(self, name: str) -> Convert:
        """SQL does not tell 2 from 2.0. It is the second only in a column that had no integer."""
        keeps_point = name.lower() in self._origins.with_fractions - self._origins.with_integers

        def convert(value: Decimal | float) -> Any:
            if isinstance(value, float):
                if not math.isfinite(value):
                    raise _not_json(value)
                return int(value) if value.is_integer() and not keeps_point and abs(value) <= EXACT_IN_DOUBLE else value
            whole, _, places = f"{value:f}".partition(".")
            places = places.rstrip("0")
            return exact_json.fraction(f"{whole}.{places or 0}") if places or keeps_point else int(whole)

        return convert

    def _object(self, parts: dict[str, DuckDBPyType]) -> Convert:
        changed = {name: each for name, kind in parts.items() if (each := self.of(kind, name))}

        def convert(value: dict[str, Any]) -> dict[str, Any]:
            value = value | {name: each(value[name]) for name, each in changed.items() if value[name] is not None}
            return self._with_own_keys(value)

        return convert

    def _with_own_keys(self, value: dict[str, Any]) -> dict[str, Any]:
        if not (isinstance(layout := value.pop(LAYOUT, None), int) and 0 <= layout < len(self._layouts)):
            return value
        added = {name: item for name, item in value.items() if item is not None}
        return {name: value[name] for name in self._layouts[layout] if name in value} | added

    def _any(self, value: Any) -> Any:
        if isinstance(value, dict):
            return self._with_own_keys({as_text(self._any(key)): self._any(item) for key, item in value.items()})
        if isinstance(value, list | tuple):
            return list(map(self._any, value))
        if isinstance(value, Decimal | float):
            return self._number("")(value)
        if isinstance(value, bytes):
            return {binary.KEY: b64encode(value).decode()}
        if isinstance(value, date | time):
            return value.isoformat()
        return value if value is None or isinstance(value, int | str) else str(value)


def _parsed(text: str) -> Any:
    try:
        return loads(text)
    except ValueError:
        raise _not_json(text) from None


def _not_json(value: Any) -> ChainstayError:
    return ChainstayError("sql_error", f"The result holds {shorten(str(value))}, which JSON cannot carry.")
