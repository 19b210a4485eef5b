"""Gives each column the DuckDB type that holds its values unchanged. Left to guess, DuckDB would make dates of texts.

Two kinds of value fit no type of SQL's. Objects that differ in their keys become structs with one more field, which
says what keys each had. A mixed column becomes an enum of its values' texts: a query reads it as text, and where it
comes out unchanged, the type shows which column it was.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import chain
from typing import Any

from chainstay.json_values import as_text, dumps
from chainstay.notation import Cell

LAYOUT = "#keys"
"""The field that numbers an object's keys, in `Origins.layouts`."""
MIXED = "#mixed "
"""Starts the last value of a mixed column's enum. Its number in `Origins.mixed` follows."""
AMBIGUOUS = 'UNION("text" VARCHAR, "#json" BLOB, "#unused" VARCHAR)'
"""For a column with both 1 and "1". The third member makes comparing it an error until the query casts it."""
_NUMBERS = {int, float, Decimal}
_DIGITS = 38
_SHORT_SCALE = 10
"""Fractions that are longer are measurements. As decimals, a product of two would overflow."""
EXACT_IN_DOUBLE = 2**53
_FIELDS = 200
_DEPTH = 16


@dataclass
class Origins:
    """What DuckDB cannot hold of the tables' values, and the result gets back. Names are in lower case."""

    layouts: dict[tuple[str, ...], int] = field(default_factory=dict)
    mixed: list[dict[str, Any]] = field(default_factory=list)
    """Each mixed column's values that are not text, by their text."""
    cells: dict[str, dict[str, Cell]] = field(default_factory=dict)
    """For each column of text, its cells with two readings."""
    with_integers: set[str] = field(default_factory=set)
    with_fractions: set[str] = field(default_factory=set)


def quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def are_plain(names: Iterable[str]) -> bool:
    """Whether SQL, which ignores case, can tell all these names apart."""
    lower = [name.lower() for name in names]
    return len(set(lower)) == len(lower) and all(name and "\0" not in name and name != LAYOUT for name in lower)


class ColumnType:
    """Learns from `see` what a column, a field or a list's items hold. Then `settle` gives the type."""

    def __init__(self, name: str, origins: Origins, depth: int = 0) -> None:
        self._name = name.lower()
        self._origins = origins
        self._depth = depth
        self.kinds: set[type] = set()
        self._largest: Any = 0
        self._scale = 0
        self._needs_digits = False
        """It has a number that a double would round."""
        self._items: ColumnType | None = None
        self._fields: dict[str, ColumnType] = {}
        self._layouts: set[tuple[str, ...]] = set()
        self._irregular = depth > _DEPTH
        self._texts: dict[str, None] = {}
        self._others: dict[str, Any] = {}
        self.encode: Callable[[Any], Any] | None = None
        """Once it is settled, rewrites a value that DuckDB cannot read from JSON as it is."""

    def see(self, values: list[Any]) -> None:
        kinds = set(map(type, values))
        if type(None) in kinds:
            kinds.remove(type(None))
            values = [value for value in values if value is not None]
        if kinds & {str, Cell}:
            cells = self._origins.cells.setdefault(self._name, {})
            cells |= {value: value for value in values if type(value) is Cell} if Cell in kinds else {}
        self.kinds |= {str if kind is Cell else kind for kind in kinds}
        if not values or self._irregular:
            return
        if self.kinds <= _NUMBERS:
            self._see_numbers(values, kinds)
        elif self.kinds == {list}:
            self._items = self._items or ColumnType(self._name, self._origins, self._depth + 1)
            self._items.see(list(chain.from_iterable(values)))
        elif self.kinds == {dict}:
            self._see_objects(values)

    def has_mixed(self) -> bool:
        """If so, `see_mixed` must be given all its values."""
        return self._is_mixed() or any(part.has_mixed() for part in self._parts())

    def see_mixed(self, values: list[Any]) -> None:
        values = [value for value in values if value is not None]
        if self._is_mixed():
            self._texts |= dict.fromkeys(value for value in values if isinstance(value, str))
            self._others |= {as_text(value): value for value in values if not isinstance(value, str)}
        elif self._items:
            self._items.see_mixed(list(chain.from_iterable(values)))
        else:
            for name, part in self._fields.items():
                part.see_mixed([value.get(name) for value in values])

    def settle(self, create_enum: Callable[[list[str]], str]) -> str:
        """The type, in SQL. `create_enum` names a new type with the given values."""
        if self._is_mixed():
            return self._settle_mixed(create_enum)
        if self._items:
            written = self._items.settle(create_enum)
            if each := self._items.encode:
                self.encode = lambda items: [None if item is None else each(item) for item in items]
            return f"{written}[]"
        if self.kinds == {dict}:
            return self._settle_object(create_enum)
        if self.is_number:
            (self._origins.with_integers if int in self.kinds else self._origins.with_fractions).add(self._name)
            return str(self._number_type())
        return "VARCHAR" if str in self.kinds else "BOOLEAN" if self.kinds else '"NULL"'

    @property
    def is_number(self) -> bool:
        return bool(self.kinds) and self.kinds <= _NUMBERS and not self._irregular and bool(self._number_type())

    def _parts(self) -> list["ColumnType"]:
        return [self._items] if self._items else list(self._fields.values())

    def _is_mixed(self) -> bool:
        if self.kinds <= _NUMBERS:
            return bool(self.kinds) and not self.is_number
        return len(self.kinds) > 1 or self._irregular

    def _see_numbers(self, values: list[Any], kinds: set[type]) -> None:
        self._largest = max(self._largest, int(max(values)), -int(min(values)))
        if kinds != {float}:
            others = values if kinds == {int} else [value for value in values if type(value) is not float]
            self._needs_digits |= Decimal in kinds or max(max(others), -min(others)) > EXACT_IN_DOUBLE
        for value in values if kinds != {int} else ():
            if type(value) is Decimal or round(value, self._scale) != value:
                self._scale = max(self._scale, -int(Decimal(str(value)).as_tuple().exponent))

    def _number_type(self) -> str | None:
        """Fractions are decimals where they can be, so that 0.1 and 0.2 add up to 0.3."""
        fits = self._largest < 10 ** max(_DIGITS - self._scale, 0) and self._scale < _DIGITS
        if self.kinds == {int}:
            return "BIGINT" if self._largest < 2**63 else "HUGEINT" if self._largest < 2**127 else None
        if self._needs_digits or (self._scale <= _SHORT_SCALE and self._largest < EXACT_IN_DOUBLE):
            return f"DECIMAL({_DIGITS}, {self._scale})" if fits else None
        return "DOUBLE"

    def _see_objects(self, values: list[dict[str, Any]]) -> None:
        layouts = dict.fromkeys(map(tuple, values))
        self._layouts.update(layouts)
        names = dict.fromkeys(chain(self._fields, *layouts))
        self._irregular = len(names) > _FIELDS or not are_plain(names)
        for name in () if self._irregular else names:
            if name not in self._fields:
                self._fields[name] = ColumnType(name, self._origins, self._depth + 1)
            self._fields[name].see([value.get(name) for value in values])

    def _settle_object(self, create_enum: Callable[[list[str]], str]) -> str:
        fields = [f"{quoted(name)} {part.settle(create_enum)}" for name, part in self._fields.items()]
        encoders = {name: part.encode for name, part in self._fields.items() if part.encode}
        numbered, layouts = len(self._layouts) > 1 or not fields, self._origins.layouts

        def encode(value: dict[str, Any]) -> dict[str, Any]:
            changed = {name: each(value[name]) for name, each in encoders.items() if value.get(name) is not None}
            return value | changed | ({LAYOUT: layouts.setdefault(tuple(value), len(layouts))} if numbered else {})

        self.encode = encode if numbered or encoders else None
        return f"STRUCT({', '.join(fields + [f'{quoted(LAYOUT)} INTEGER'] * numbered)})"

    def _settle_mixed(self, create_enum: Callable[[list[str]], str]) -> str:
        tag = f"{MIXED}{len(self._origins.mixed)}"
        if tag in self._texts or not self._texts.keys().isdisjoint(self._others):
            self.encode = _as_member
            return AMBIGUOUS
        self._origins.mixed.append(self._others)
        self.encode = as_text
        numbers = sorted((text for text, value in self._others.items() if type(value) in _NUMBERS), key=Decimal)
        return create_enum([*numbers, *sorted({*self._texts, *self._others}.difference(numbers)), tag])


def _as_member(value: Any) -> dict[str, str]:
    if isinstance(value, str):
        return {"text": value}
    return {
        "#json": "".join(chr(byte) if 31 < byte < 127 and byte != 92 else f"\\x{byte:02X}" for byte in dumps(value))
    }
