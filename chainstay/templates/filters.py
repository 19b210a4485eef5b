"""The filters and methods that templates may use. Jinja's own are kept unless they hide bad data or have no bound."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from jinja2 import Undefined
from jinja2.filters import FILTERS as JINJA

from chainstay.exact_json import parsed_or_text
from chainstay.json_values import MISSING, Row, as_text, dumps, is_list, kind_of, loads
from chainstay.templates import quota

MOST_ITEMS = 1_000_000


def plain(value: Any) -> Any:
    """A computed value as JSON data: lazy sequences are read, and a missing name inside it is an error."""
    if value is None or type(value) in (str, int, float, bool, Row):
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
    return separator.join(parts)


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
    try:
        return kind(float(value) if isinstance(value, str) and "." in value else value)
    except (TypeError, ValueError):
        if default is not MISSING or value is None:
            return None if default is MISSING else default
        raise ValueError(f"{value!r} is not a number") from None


def _on_text(function: Callable[..., Any]) -> Callable[..., Any]:
    """An empty cell stays empty instead of becoming the word None."""
    return lambda value, *args, **options: None if value is None else function(text(value), *args, **options)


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
    return value is not None and (text(item) if isinstance(value, str) else item) in value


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


def _on_object(function: Callable[..., Any]) -> Callable[..., Any]:
    """The null of a skipped step stays null."""
    return lambda value, *args: None if value is None else function(dict(value), *args)


_KEPT = (
    "abs count dictsort e escape first groupby items last length list map max min reject rejectattr reverse select "
    "selectattr sort sum truncate unique urlencode"
)
FILTERS: dict[str, Callable[..., Any]] = {
    **{name: JINJA[name] for name in _KEPT.split()},
    **{name: _on_text(JINJA[name]) for name in ("capitalize", "lower", "striptags", "title", "trim", "upper")},
    "batch": _bounded(JINJA["batch"], MOST_ITEMS),
    "compact": _on_object(lambda value: {key: item for key, item in value.items() if item is not None}),
    "contains": _contains,
    "d": _default,
    "default": _default,
    "flatten": _flatten,
    "float": partial(_number, float),
    "format": lambda pattern, *values: percent(pattern, values),
    "fromjson": _on_text(loads),
    "indent": _on_text(_bounded(JINJA["indent"], 100)),
    "int": partial(_number, int),
    "join": join,
    "merge": _merge,
    "only": _on_object(lambda value, *keys: {key: value[key] for key in keys if key in value}),
    "parsed": lambda value: parsed_or_text(value) if isinstance(value, str) else value,
    "replace": _on_text(replace),
    "round": _bounded(JINJA["round"], 100),
    "size": _size,
    "split": _on_text(str.split),
    "string": text,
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
    dict: {name: getattr(dict, name) for name in ("get", "items", "keys", "values")},
    list: {name: getattr(list, name) for name in ("count", "index")},
}


def method(value: Any, name: str) -> Callable[..., Any]:
    """`value.name(...)`. A dot alone never finds a method, so that `result.items` is always the key."""
    if isinstance(value, Undefined):
        value._fail_with_undefined_error()
    for kind, methods in _METHODS.items():
        if isinstance(value, kind) and name in methods:
            return partial(methods[name], value)
    raise TypeError(f"{kind_of(value)} has no method {name}()")
