"""The functions and methods of the foreign expression languages, as native code."""

from chainstay.errors import suggest
from chainstay.formats.foreign.code import Binds, Code, listed
from chainstay.formats.foreign.parts import UnsupportedError

_URL_ENCODE = " | string | urlencode | replace('/', '%2F')"
# By names and number of values. `a.f(b)` and `f(a, b)` are the same call.
_FORMS = {
    ("abs", 1): "{0:o} | abs",
    ("add append", 2): "({0:o} + [{1}])",
    ("bool", 1): "(true if {0:o} else false)",
    ("capitalize", 1): "{0:o} | capitalize",
    ("contains includes", 2): "{0:o} | contains({1})",
    ("distinct uniq", 1): "{0:o} | unique(true) | list",
    ("endsWith endswith hasSuffix", 2): "({0:o} | string).endswith({1})",
    ("first", 1): "{0:o} | first | default(none)",
    ("flat flatten", 1): "{0:o} | flatten",
    ("float", 1): "{0:o} | float",
    ("fromJSON", 1): "{0:o} | fromjson",
    ("get", 2): "{0:a}[{1}] | default(none)",
    ("get", 3): "{0:a}[{1}] | default({2})",
    ("indexOf", 2): "({0:a}.find({1}) if {0:o} is string else {0:a}.index({1}) if {1:o} in {0:o} else -1)",
    ("int", 1): "{0:o} | int",
    ("join", 1): "{0:o} | join(',')",
    ("join", 2): "{0:o} | join({1})",
    ("keys", 1): "{0:a}.keys() | list",
    ("last", 1): "{0:o} | last | default(none)",
    ("len length", 1): "{0:o} | default([]) | length",
    ("lower toLowerCase", 1): "{0:o} | lower",
    ("max", 1): "{0:o} | max",
    ("max", 2): "[{0}, {1}] | max",
    ("min", 1): "{0:o} | min",
    ("min", 2): "[{0}, {1}] | min",
    ("notNull", 1): "{0:o} | reject('none') | list",
    ("range", 1): "range({0}) | list",
    ("range", 2): "range({0}, {1}) | list",
    ("replace replaceAll", 3): "{0:o} | replace({1}, {2})",
    ("reverse", 1): "{0:a}[::-1]",
    ("round", 1): "{0:o} | round | int",
    ("round", 2): "{0:o} | round({1})",
    ("sort", 1): "{0:o} | sort(case_sensitive=true)",
    ("split", 1): "{0:o} | split",
    ("split", 2): "{0:o} | split({1})",
    ("startsWith startswith hasPrefix", 2): "({0:o} | string).startswith({1})",
    ("str string toString", 1): "{0:o} | string",
    ("substring slice", 2): "{0:a}[{1}:]",
    ("substring slice", 3): "{0:a}[{1}:{2}]",
    ("sum", 1): "{0:o} | sum",
    ("take", 2): "{0:a}[:{1}]",
    ("toJSON toJson", 1): "{0:o} | tojson",
    ("trim strip", 1): "{0:o} | trim",
    ("upper toUpperCase", 1): "{0:o} | upper",
    ("urlEncode", 1): "{0:o}" + _URL_ENCODE,
    ("values", 1): "{0:a}.values() | list",
}
_CALLS = {(name, count): form for (names, count), form in _FORMS.items() for name in names.split()}
OVER_ITEMS = ("map", "filter", "sort", "distinctBy")
NAMES = frozenset({"array", "concat", *OVER_ITEMS, *(name for name, _ in _CALLS)})


def call(name: str, values: list[Code]) -> Code:
    if name == "array":
        return listed(values)
    if name == "concat":
        return listed(values).pipe("join")
    if name not in NAMES:
        raise UnsupportedError(f"{name}() is not supported. {suggest(name, sorted(NAMES), 'functions')}")
    if (name, len(values)) not in _CALLS:
        raise UnsupportedError(f"{name}() is not supported with these arguments. Convert the file and use a `script`.")
    return Code(_CALLS[name, len(values)].format(*values), Binds.FILTER)


def without_url_encoding(code: Code) -> Code:
    return Code(code.source.removesuffix(_URL_ENCODE), Binds.FILTER) if code.source.endswith(_URL_ENCODE) else code


def over_items(name: str, items: Code, path: str, test: tuple[str, Code] | None) -> Code:
    """A method that takes a quoted `item.PATH`, which for `filter` may be followed by a comparison."""
    if test and name != "filter":
        raise UnsupportedError(f'{name}() takes only a path such as "item.id". Convert the file and use a `script`.')
    attribute = f"attribute={path!r}" if path else "attribute=none"
    if name == "filter":
        arguments = [*([repr(path)] if path else []), *([repr(test[0]), str(test[1])] if test else [])]
        return items.pipe(f"{'selectattr' if path else 'select'}({', '.join(arguments)}) | list")
    if name == "map":
        return items.pipe(f"map({attribute}) | map('default', none) | list")
    return items.pipe(f"{'sort' if name == 'sort' else 'unique'}(case_sensitive=true, {attribute}) | list")
