"""The filters and methods that templates may use. Jinja's own are kept unless they hide bad data or have no bound."""

import operator
import re
from collections.abc import Callable, Iterable
from decimal import Context, Decimal
from functools import partial, reduce
from typing import Any

from jinja2 import Environment, Undefined, pass_environment
from jinja2.filters import FILTERS as JINJA
from jinja2.filters import make_attrgetter

from chainstay.binary import KEY, is_bytes
from chainstay.exact_json import fraction, parsed_or_text
from chainstay.json_schema import spellings
from chainstay.json_values import MISSING, Row, as_text, dumps, is_list, kind_of, loads
from chainstay.notation import Cell, made_from
from chainstay.templates import formats, quota
from chainstay.templates.arithmetic import calculate, numeric, operands, sort_keys, within

MOST_ITEMS = 1_000_000


def plain(value: Any) -> Any:
    """A computed value as JSON data: lazy sequences are read, and a missing name inside it is an error."""
    if value is None or type(value) in (str, int, float, bool, Row, Cell, Decimal):
        return value
    quota.spend()
    if isinstance(value, Undefined):
        value._fail_with_undefined_error()
    if isinstance(value, str):
        return str(value)
    if isinstance(value, dict):
        return {as_text(key): plain(item) for key, item in value.items()}
    if is_list(value) and not isinstance(value, list | tuple | range):
        return value  # A table stays a handle.
    if isinstance(value, Iterable):
        return [plain(item) for item in value]
    raise TypeError("the result is not data; a function or method needs () after it")


def text(value: Any) -> str:
    return as_text(plain(value))


def join(items: Iterable[Any], separator: str = "", attribute: str | None = None) -> str:
    parts = [text(item if attribute is None else item[attribute]) for item in quota.paced(items)]
    quota.allow(sum(map(len, parts)) + len(separator) * len(parts))
    joined: str = made_from(separator.join(parts), *parts)
    return joined


def replace(value: str, old: str, new: Any, count: int = -1) -> str:
    quota.allow(len(value) + value.count(old) * len(text(new)))
    return value.replace(old, text(new), count)


def percent(pattern: str, values: Any) -> str:
    if re.search(r"%[^a-zA-Z%]*(\*|\d{4})", pattern):
        raise ValueError("a format's width must be written out, and under 1000")
    return str(pattern % values)


def _default(value: Any, fallback: Any = "", boolean: bool = False) -> Any:
    return fallback if value is None or isinstance(value, Undefined) or (boolean and not value) else value


def _number(kind: type[int] | type[float], value: Any, default: Any = MISSING) -> Any:
    """Jinja's `int` and `float` turn anything unreadable into 0."""
    number = numeric(spellings.integer(value) if kind is int and isinstance(value, str) else value)
    if isinstance(number, Undefined):
        number._fail_with_undefined_error()
    if isinstance(number, int | float | Decimal):
        return int(number) if kind is int else fraction(str(+number if isinstance(number, int) else number))
    if default is not MISSING or value is None:
        return None if default is MISSING else default
    raise ValueError(f"{value!r} is not a number")


def _round(value: Any, precision: int = 0, method: str = "common") -> Any:
    number = operands("/", value, 1)[0]
    if not isinstance(number, Decimal):
        return JINJA["round"](number, precision, method)
    rounding = {"common": "ROUND_HALF_EVEN", "ceil": "ROUND_CEILING", "floor": "ROUND_FLOOR"}[method]
    return fraction(str(number.quantize(Decimal(1).scaleb(-precision), rounding, Context(prec=500))))


@pass_environment
def _sum(environment: Environment, items: Any, attribute: str | None = None, start: Any = 0) -> Any:
    """Adding up lists takes quadratic time, so it is paced."""
    values = map(make_attrgetter(environment, attribute), quota.paced(items))
    return reduce(lambda total, value: calculate(operator.add, *operands("+", total, value)), values, start)


@pass_environment
def _sort(
    environment: Environment, items: Any, reverse: bool = False, case_sensitive: bool = False, attribute: Any = None
) -> Any:
    items = list(quota.paced(items))
    for name in reversed(attribute.split(",") if isinstance(attribute, str) else [attribute]):
        if keys := sort_keys(map(make_attrgetter(environment, name), items)):
            items = [items[at] for at in sorted(range(len(items)), key=keys.__getitem__, reverse=reverse)]
        else:
            items = JINJA["sort"](environment, items, reverse, case_sensitive, name)
    return items


@pass_environment
def _groupby(environment: Environment, items: Any, *args: Any, **options: Any) -> Any:
    return _sort_if_numbers(JINJA["groupby"](environment, items, *args, **options), 0, reverse=False)


def _dictsort(value: Any, case_sensitive: bool = False, by: str = "key", reverse: bool = False) -> Any:
    return _sort_if_numbers(JINJA["dictsort"](value, case_sensitive, by, reverse), int(by == "value"), reverse=reverse)


def _sort_if_numbers(pairs: list[Any], side: int, *, reverse: bool) -> list[Any]:
    keys = sort_keys(pair[side] for pair in pairs)
    return [pairs[at] for at in sorted(range(len(pairs)), key=keys.__getitem__, reverse=reverse)] if keys else pairs


def _extreme(pick: Callable[..., int]) -> Callable[..., Any]:
    @pass_environment
    def extreme(environment: Environment, items: Any, case_sensitive: bool = False, attribute: Any = None) -> Any:
        items = list(quota.paced(items))
        if keys := sort_keys(map(make_attrgetter(environment, attribute), items)):
            return items[pick(range(len(items)), key=keys.__getitem__)]
        return JINJA[pick.__name__](environment, items, case_sensitive, attribute)

    return extreme


def _on_text(function: Callable[..., Any]) -> Callable[..., Any]:
    """An empty cell stays empty instead of becoming the word None."""
    return lambda value, *args, **options: (
        None if value is None else made_from(function(text(value), *args, **options), value)
    )


def _on_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, *args, **options: None if value is None else function(plain(value), *args, **options)


def _bounded(function: Callable[..., Any], most: int) -> Callable[..., Any]:
    def bounded(value: Any, *args: Any, **options: Any) -> Any:
        for size in (*args, *options.values()):
            quota.allow(abs(size) if isinstance(size, int) else len(text(size)), most)
        return function(value, *args, **options)

    return bounded


def _merge(*objects: Any) -> dict[str, Any]:
    """One object with the keys of all; a later one wins. What is no object, such as a skipped step, adds none."""
    return {key: item for each in map(plain, objects) if isinstance(each, dict) for key, item in each.items()}


def _size(value: Any) -> Any:
    """JavaScript's `.length`: an object's own key of that name comes first, and null has none."""
    if isinstance(value, dict) and "length" in value:
        return value["length"]
    return None if value is None else len(value)


def _contains(value: Any, item: Any) -> bool:
    return value is not None and within(text(item) if isinstance(value, str) else item, value)


def _flatten(items: Iterable[Any]) -> list[Any]:
    flat: list[Any] = []
    for item in quota.paced(items):
        flat += item if is_list(item) else [item]
        quota.allow(len(flat), MOST_ITEMS)
    return flat


def _tool_text(output: dict[str, Any]) -> str:
    """An `mcp_call`'s whole answer as text: a line for each block, with those that are not text as JSON."""
    blocks = [block["text"] if block.get("type") == "text" else block for block in output["content"]]
    return join(blocks or [output["result"]], "\n")


def _b64encode(value: Any, url: bool = False) -> Any:
    if is_bytes(given := plain(value)):
        return given[KEY].replace("+", "-").replace("/", "_") if url else given[KEY]
    return _on_text(formats.ON_TEXT["b64encode"])(value, url)


def _on_object(function: Callable[..., Any]) -> Callable[..., Any]:
    """The null of a skipped step stays null."""
    return lambda value, *args: None if value is None else function(dict(value), *args)


_KEPT = (
    "count e escape first items last length list map reject rejectattr reverse select selectattr truncate unique "
    "urlencode"
)
FILTERS: dict[str, Callable[..., Any]] = {
    **{name: JINJA[name] for name in _KEPT.split()},
    **{name: _on_text(JINJA[name]) for name in ("capitalize", "lower", "striptags", "title", "trim", "upper")},
    **{name: _on_text(function) for name, function in formats.ON_TEXT.items()},
    **{name: _on_value(function) for name, function in formats.ON_VALUES.items()},
    "abs": lambda value: calculate(abs, numeric(value)),
    "b64encode": _b64encode,
    "batch": _bounded(JINJA["batch"], MOST_ITEMS),
    "compact": _on_object(lambda value: {key: item for key, item in value.items() if item is not None}),
    "contains": _contains,
    "d": _default,
    "default": _default,
    "dictsort": _dictsort,
    "flatten": _flatten,
    "float": partial(_number, float),
    "format": lambda pattern, *values: percent(pattern, values),
    "fromjson": _on_text(loads),
    "groupby": _groupby,
    "indent": _on_text(_bounded(JINJA["indent"], 100)),
    "int": partial(_number, int),
    "join": join,
    "max": _extreme(max),
    "merge": _merge,
    "min": _extreme(min),
    "only": _on_object(lambda value, *keys: {key: value[key] for key in keys if key in value}),
    "parsed": lambda value: parsed_or_text(value) if isinstance(value, str) else value,
    "replace": _on_text(replace),
    "round": _bounded(_round, 100),
    "regex_test": lambda value, pattern: formats.ON_TEXT["regex_test"](text(value), pattern),
    "size": _size,
    "sort": _sort,
    "split": _on_text(str.split),
    "string": text,
    "sum": _sum,
    "text": _on_text(str),
    "text_values": _on_object(lambda value: {key: text(item) for key, item in value.items()}),
    "tojson": lambda value: dumps(plain(value)).decode(),
    "tool_text": _tool_text,
}

_TEXT_METHODS = (
    "capitalize count endswith find isalpha isdigit lower lstrip removeprefix removesuffix rsplit rstrip split "
    "splitlines startswith strip title upper"
)
_METHODS: dict[type, dict[str, Callable[..., Any]]] = {
    str: {
        **{name: getattr(str, name) for name in _TEXT_METHODS.split()},
        "join": lambda separator, items: join(items, separator),
        "replace": replace,
    },
    dict: {
        **{name: getattr(dict, name) for name in ("items", "keys", "values")},
        "get": lambda value, *args: value.get(*args),  # A request's headers have their own, which ignores case.
    },
    list: {name: getattr(list, name) for name in ("count", "index")},
}


def method(value: Any, name: str) -> Callable[..., Any]:
    """`value.name(...)`. A dot alone never finds a method, so that `result.items` is always the key."""
    if isinstance(value, Undefined):
        value._fail_with_undefined_error()
    for kind, methods in _METHODS.items():
        if isinstance(value, kind) and name in methods:
            function = methods[name]
            return lambda *args, **options: made_from(function(value, *args, **options), value)
    raise TypeError(f"{kind_of(value)} has no method {name}()")
