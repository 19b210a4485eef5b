"""Operators and comparisons. Text that spells a number, as every CSV cell does, counts as that number."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from decimal import Context, Decimal, localcontext
from typing import Any

from chainstay.exact_json import fraction
from chainstay.json_schema import spellings
from chainstay.json_values import is_list, shorten
from chainstay.templates import quota

REMEDY = "Convert it with `| int` or `| float`, or give its column a type under `columns`"
_NUMBERS = (int, float, Decimal)
_LOCAL_DATE = re.compile(r"(?!\d{4}-\d\d-\d\d)(?=.{6,40}$).*(?<!\d)(?:19|20)\d\d(?!\d)")
"""A quick test for a date such as `31.01.2027`. Those in ISO 8601 are in order as text."""
_EXACT = Context(prec=100)


class Quoted(str):
    """Text that the template's author put in quotes, as in `'0' * 5`, and so meant as text."""


def is_number(value: Any) -> bool:
    return type(value) in _NUMBERS


def numeric(value: Any) -> Any:
    """The number that text spells. Anything else comes back as it is."""
    return spellings.number(value) if isinstance(value, str) else value


def operands(symbol: str, left: Any, right: Any) -> tuple[Any, Any]:
    """What an arithmetic operator works on."""
    texts = [each for each in (left, right) if isinstance(each, str)]
    if not texts or (symbol in "+*%" and any(isinstance(each, Quoted) for each in texts)):
        return left, right
    if symbol == "%" and isinstance(left, str) and "%" in left:
        return left, right  # A pattern to fill in.
    if symbol == "+" and len(texts) == 2:
        if all(map(spellings.is_number, texts)):
            raise TypeError(
                f"{left!r} and {right!r} are text, so `+` could add them or join them. To add: {REMEDY}. "
                "To join, use `~`."
            )
        return left, right
    left, right = numeric(left), numeric(right)
    for each in (left, right):
        # A word can be repeated, but `$5` was meant as a number.
        if isinstance(each, str) and (symbol != "*" or any(map(str.isdigit, each))):
            raise TypeError(f"{shorten(each, 60)!r} is text, not a number. {REMEDY}.")
    return left, right


def calculate(function: Callable[..., Any], *values: Any) -> Any:
    """Applies an operator. With a number that is too long for a float, it works in decimal."""
    if Decimal not in map(type, values) or not all(map(is_number, values)):
        return function(*values)
    with localcontext(_EXACT):
        exact = [Decimal(repr(each)) if type(each) is float else Decimal(each) for each in values]
        if function in (operator.floordiv, operator.mod):  # Decimal rounds these towards zero, and Python downwards.
            whole, rest = divmod(exact[0], exact[1])
            if rest and (rest < 0) != (exact[1] < 0):
                whole, rest = whole - 1, rest + exact[1]
            return fraction(str(whole if function is operator.floordiv else rest))
        return fraction(str(function(*exact)))


def equal(left: Any, right: Any) -> bool:
    if isinstance(left, str) != isinstance(right, str):
        text, other = (left, right) if isinstance(left, str) else (right, left)
        if is_number(other):
            return bool(spellings.number(text) == other)
        if isinstance(other, bool):
            return spellings.boolean(text) == other
    if isinstance(left, list) and isinstance(right, list) and left != right:
        return len(left) == len(right) and all(map(equal, quota.paced(left), right))
    return bool(left == right)


def tested(value: Any, column: str) -> Any:
    """A cell that is used as a condition. Like any text `no` would be true, although it might also mean Norway."""
    if isinstance(value, str) and spellings.boolean(value) is False:
        raise TypeError(
            f"the column {column!r} holds the text {value!r}, which could mean false or only not empty. Compare it, as "
            "with `== true` or `is not none`, or give the column a type under `columns`."
        )
    return value


def within(item: Any, items: Any) -> bool:
    """As `equal` with any of a list's items, but at the speed of `in` wherever the types allow."""
    if isinstance(items, Iterator):  # As `map` and `select` give.
        items = list(quota.paced(items))
    if item in items or not is_list(items):
        return item in items
    kinds = set(map(type, items))
    if isinstance(item, str):
        if not kinds.isdisjoint(_NUMBERS) and spellings.number(item) in items:
            return True
        return bool in kinds and spellings.boolean(item) in items
    return any(issubclass(kind, str) for kind in kinds) and any(equal(item, each) for each in quota.paced(items))


def _as_dates(values: list[Any]) -> list[datetime] | None:
    """None unless all are dates, and some are written in a way that would put them out of order as text."""
    if not (all(isinstance(each, str) for each in values) and any(map(_LOCAL_DATE.match, values))):
        return None
    moments = []
    for each in values:
        if (moment := spellings.moment(each)) is None:
            return None
        moments.append(moment.replace(tzinfo=moment.tzinfo or UTC))
    return moments


def _ordering(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], bool]:
    def compare(left: Any, right: Any) -> bool:
        if isinstance(left, str) or isinstance(right, str):
            if all(is_number(each) or spellings.is_number(each) for each in (left, right)):
                return bool(function(numeric(left), numeric(right)))
            if is_number(left) or is_number(right):
                text = left if isinstance(left, str) else right
                raise TypeError(f"{shorten(text, 60)!r} is text, not a number. {REMEDY}.")
        return bool(function(*(_as_dates([left, right]) or (left, right))))

    return compare


COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": equal,
    "ne": lambda left, right: not equal(left, right),
    "lt": _ordering(operator.lt),
    "lteq": _ordering(operator.le),
    "gt": _ordering(operator.gt),
    "gteq": _ordering(operator.ge),
    "in": within,
    "notin": lambda item, items: not within(item, items),
}
"""By the names that Jinja's parser gives the operators."""

_TEST_NAMES = {
    "eq": "eq == equalto",
    "ne": "ne !=",
    "lt": "lt < lessthan",
    "lteq": "le <=",
    "gt": "gt > greaterthan",
    "gteq": "ge >=",
    "in": "in",
}
TESTS: dict[str, Callable[..., bool]] = {
    **{name: COMPARISONS[symbol] for symbol, names in _TEST_NAMES.items() for name in names.split()},
    "divisibleby": lambda value, by: calculate(operator.mod, *operands("/", value, by)) == 0,
    "even": lambda value: TESTS["divisibleby"](value, 2),
    "odd": lambda value: calculate(operator.mod, *operands("/", value, 2)) == 1,
}


def sort_keys(values: Iterable[Any]) -> list[Any] | None:
    """The values as numbers, if some are text and all spell one, or as dates. Otherwise None."""
    found = list(values)
    if any(isinstance(each, str) for each in found) and all(is_number(v) or spellings.is_number(v) for v in found):
        return [numeric(each) for each in found]
    return _as_dates(found)
