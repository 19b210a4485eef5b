"""Converts and checks values by a JSON Schema, and says what is wrong in the user's terms."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from jsonschema_rs import ValidationError

from chainstay.errors import ChainstayError
from chainstay.json_schema.conversion import Compiler, Doubts, for_validator, is_valid
from chainstay.json_schema.repair import Path, members, pointer, resolve, usable

_PROBLEMS_SHOWN = 20
_NAMES_SHOWN = 30
_VALUE_SHOWN = 80
_ARTICLES = {
    "string": "text",
    "integer": "an integer",
    "number": "a number",
    "boolean": "true or false",
    "array": "a list",
    "object": "an object",
    "null": "null",
}


class Schema:
    """Costly to build and cheap to use, so keep it."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema, self._validator = usable(schema)
        self._convert = Compiler(self._schema).convert
        self._has_dates = '"format":"date' in _json(self._schema)
        self.required: frozenset[str] = frozenset(self._names(self._schema, "required"))

    def convert(self, value: Any) -> Any:
        """The value with the types that the schema asks for. Parts that need no change are shared with `value`."""
        doubts: Doubts = []
        try:
            # A date in any spelling is valid, since `format` is not asserted.
            if not self._has_dates and is_valid(self._validator, value):
                return value
            value = self._convert(value, doubts)
            if not doubts and is_valid(self._validator, value):
                return value
            problems = self._problems(value, doubts)
        except (ValueError, RecursionError) as error:
            problems = [_not_json(error)]
        details = next((why.details for _, why in doubts if why.details), None)
        raise ChainstayError("invalid_arguments", " ".join(problems), details=details)

    def problems(self, value: Any) -> list[str]:
        """What is wrong with the value as it stands, a sentence each."""
        try:
            return self._problems(value, [])
        except ValueError as error:
            return [_not_json(error)]

    def _problems(self, value: Any, doubts: Doubts) -> list[str]:
        value = for_validator(value)
        found = [(path, str(why)) for path, why in doubts[: _PROBLEMS_SHOWN + 1]]
        explained = {path for path, _ in doubts}
        for error in islice(self._validator.iter_errors(value), _PROBLEMS_SHOWN + 1):
            found += [problem for problem in self._explain(error, value) if problem[0] not in explained]
        lines = list(dict.fromkeys(f"{_place(path)}{text}." for path, text in found))
        return lines if len(lines) <= _PROBLEMS_SHOWN else [*lines[:_PROBLEMS_SHOWN], "There are more problems."]

    def _explain(self, error: ValidationError, root: Any) -> Iterator[tuple[Path, str]]:
        path, value = _locate(root, error.instance_path)
        keyword, facts = error.kind.name, error.kind.as_dict()
        if keyword in ("anyOf", "oneOf") and (branches := facts.get("context")) and all(branches):
            near = [branch for branch in branches if not any(_wrong_type(each, error) for each in branch)]
            if near:
                for each in min(near, key=lambda branch: (any(e.kind.name == "const" for e in branch), len(branch))):
                    yield from self._explain(each, root)
            else:
                kinds = [each.kind.as_dict() for branch in branches for each in branch if _wrong_type(each, error)]
                yield path, _expected([name for kind in kinds for name in kind["types"]], value)
        elif keyword == "type":
            yield path, _expected(facts["types"], value)
        elif keyword == "enum":
            yield path, f"expected one of {_listed(facts['options'])}, got {_short(value)}"
        elif keyword == "const":
            yield path, f"expected {_short(facts['expected_value'])}, got {_short(value)}"
        elif keyword == "required":
            yield path, f"{_short(facts['property'])} is missing {self._keys(error, value)}"
        elif keyword in ("additionalProperties", "unevaluatedProperties"):
            yield path, f"unexpected {_listed(facts['unexpected'])} {self._keys(error, value)}"
        else:
            yield path, _library_message(error, value)

    def _keys(self, error: ValidationError, value: dict[str, Any]) -> str:
        _, node = resolve(self._schema, pointer(error.schema_path[:-1])) or ((), {})
        takes = list(dict.fromkeys([*self._names(node, "properties"), *self._names(node, "required")]))
        return f"(given: {_listed(list(value))}; the schema takes: {_listed(takes)})"

    def _names(self, node: Any, keyword: str) -> list[str]:
        """The names under `keyword` in the node and in the schemas that always apply with it."""
        names: list[str] = []
        nodes = [node]
        for each in nodes:
            if isinstance(each, dict):
                names += map(str, [*members(each, keyword, list), *members(each, keyword, dict)])
                _, target = resolve(self._schema, each.get("$ref")) or ((), None)
                nodes += [part for part in (target, *members(each, "allOf", list)) if not any(part is n for n in nodes)]
        return names


def _locate(value: Any, parts: Sequence[str | int]) -> tuple[Path, Any]:
    path: list[str | int] = []
    for part in parts:
        path.append(str(part) if isinstance(value, dict) else part)
        value = value[path[-1]]
    return tuple(path), value


def _wrong_type(error: ValidationError, parent: ValidationError) -> bool:
    return error.kind.name == "type" and error.instance_path == parent.instance_path


def _expected(types: list[str], value: Any) -> str:
    return f"expected {' or '.join(_ARTICLES[name] for name in dict.fromkeys(types))}, got {_short(value)}"


def _library_message(error: ValidationError, value: Any) -> str:
    message = error.message.replace(_json(value), _short(value))
    return message if len(message) <= 400 else f"{message[:_VALUE_SHOWN]}...{message[-200:]}"


def _not_json(error: Exception) -> str:
    return f"The value cannot be sent as JSON: {error}."


def _place(path: Path) -> str:
    text = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
    return f"{text}: " if text else ""


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def _short(value: Any) -> str:
    text = _json(value)
    return text if len(text) <= _VALUE_SHOWN else text[:_VALUE_SHOWN] + "..."


def _listed(values: list[Any]) -> str:
    more = f" and {len(values) - _NAMES_SHOWN} more" if len(values) > _NAMES_SHOWN else ""
    return ", ".join(map(_short, values[:_NAMES_SHOWN])) + more or "nothing"
