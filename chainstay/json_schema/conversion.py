"""Compiles a JSON Schema into a function that gives values the types it asks for."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from functools import cached_property, partial
from typing import Any

import jsonschema_rs

from chainstay.exact_json import parsed_or_text
from chainstay.json_schema import spellings
from chainstay.json_schema.repair import Path, members, pointer, resolve

Doubts = list[tuple[Path, spellings.UnclearError]]
"""Text that was left alone for having no single reading: its place, and why."""

Convert = Callable[[Any, Doubts], Any]
"""Never changes its argument, and returns that very object if there is nothing to convert."""

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class Compiler:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._targets: dict[tuple[Path, frozenset[Path]], Convert] = {}
        self.convert = self._node(root, (), frozenset({()}))

    def _node(self, node: Any, path: Path, entered: frozenset[Path] = frozenset()) -> Convert:
        """`entered` holds the references followed for this same value, so that a circle of them ends."""
        if not isinstance(node, dict):
            return _keep
        steps = [_typed(_types(node))]
        if node.get("format") in ("date", "date-time"):
            steps.append(_reading(partial(spellings.iso_date, with_time=node["format"] == "date-time")))
        if (target := resolve(self._root, node.get("$ref"))) and target[0] not in entered:
            steps.append(self._reference(*target, entered))
        steps += [self._object(node, path), self._array(node, path)]
        steps += [
            self._node(part, (*path, "allOf", at), entered) for at, part in enumerate(members(node, "allOf", list))
        ]
        steps += [
            self._union(members(node, key, list), (*path, key), entered) for key in ("anyOf", "oneOf") if key in node
        ]
        return _in_turn([step for step in steps if step is not _keep])

    def _reference(self, path: Path, node: Any, entered: frozenset[Path]) -> Convert:
        key = (path, entered)

        # Compiled on first use, since a schema may contain itself or chain hundreds of definitions.
        def convert(value: Any, doubts: Doubts) -> Any:
            if key not in self._targets:
                self._targets[key] = self._node(node, path, entered | {path})
            return self._targets[key](value, doubts)

        return convert

    def _object(self, node: dict[str, Any], path: Path) -> Convert:
        named = {
            key: self._node(part, (*path, "properties", key)) for key, part in members(node, "properties", dict).items()
        }
        other = self._node(node.get("additionalProperties"), (*path, "additionalProperties"))
        patterns = []
        for pattern, part in members(node, "patternProperties", dict).items():
            with suppress(re.error):
                patterns.append((re.compile(pattern), self._node(part, (*path, "patternProperties", pattern))))
        if not named and not patterns and other is _keep:
            return _keep

        def for_key(key: str) -> Convert:
            return named.get(key) or next((each for pattern, each in patterns if pattern.search(str(key))), other)

        return _each_item(dict, dict.items, for_key)

    def _array(self, node: dict[str, Any], path: Path) -> Convert:
        first, rest = ("items", "additionalItems") if isinstance(node.get("items"), list) else ("prefixItems", "items")
        leading = [self._node(part, (*path, first, at)) for at, part in enumerate(members(node, first, list))]
        other = self._node(node.get(rest), (*path, rest))
        if not leading and other is _keep:
            return _keep

        return _each_item(list, enumerate, lambda at: leading[at] if at < len(leading) else other)

    def _union(self, parts: list[Any], path: Path, entered: frozenset[Path]) -> Convert:
        branches = [(self._node(part, (*path, at), entered), self._test((*path, at))) for at, part in enumerate(parts)]

        def convert(value: Any, doubts: Doubts) -> Any:
            fitting = []
            unclear: Doubts = []
            nearest = value
            for branch, test in branches:
                found: Doubts = []
                converted = branch(value, found)
                accepted = test(converted)
                if accepted and not found:
                    if converted is value:
                        return value
                    fitting.append(converted)
                elif found and (accepted or not unclear):
                    unclear, nearest = found, converted
                elif nearest is value:
                    nearest = converted  # so that the message is about what is still wrong
            if fitting:
                return min(fitting, key=lambda each: isinstance(each, bool))  # "1" is a number before it is true
            doubts += unclear
            return nearest

        return convert

    def _test(self, path: Path) -> Callable[[Any], bool]:
        validator = self._validators.get(pointer(path))
        return partial(is_valid, validator) if validator else lambda value: True  # a keyword that this draft ignores

    @cached_property
    def _validators(self) -> jsonschema_rs.ValidatorMap:
        return jsonschema_rs.validator_map_for(self._root, validate_formats=False, offline=True)


def is_valid(validator: jsonschema_rs.Validator, value: Any) -> bool:
    try:
        return validator.is_valid(value)
    except ValueError:
        return validator.is_valid(for_validator(value))


def for_validator(value: Any) -> Any:
    """The validator takes no subclass of `str`, which a table's cell may be."""
    if isinstance(value, dict):
        return {key: for_validator(item) for key, item in value.items()}
    if isinstance(value, list):
        return [for_validator(item) for item in value]
    return str(value) if isinstance(value, str) else value


def _keep(value: Any, doubts: Doubts) -> Any:
    return value


def _in_turn(steps: list[Convert]) -> Convert:
    if len(steps) < 2:
        return steps[0] if steps else _keep

    def convert(value: Any, doubts: Doubts) -> Any:
        for step in steps:
            value = step(value, doubts)
        return value

    return convert


def _each_item(
    kind: type, pairs: Callable[[Any], Iterable[tuple[Any, Any]]], for_key: Callable[[Any], Convert]
) -> Convert:
    """Converts the items of an object or a list, which is copied only if one changes."""

    def convert(value: Any, doubts: Doubts) -> Any:
        if not isinstance(value, kind):
            return value
        result: Any = value
        for key, item in pairs(value):
            known = len(doubts)
            converted = for_key(key)(item, doubts)
            if converted is not item:
                if result is value:
                    result = kind(value)
                result[key] = converted
            if doubts:
                doubts[known:] = [((key, *path), why) for path, why in doubts[known:]]
        return result

    return convert


def _types(node: dict[str, Any]) -> set[str]:
    if "type" in node:
        return {node["type"]} if isinstance(node["type"], str) else set(map(str, members(node, "type", list)))
    choices = [node["const"]] if "const" in node else members(node, "enum", list)
    return {_TYPE_NAMES.get(type(choice), "null") for choice in choices}


def _typed(types: set[str]) -> Convert:
    if "string" in types:
        return _keep if types & {"integer", "number"} else _as_text
    readers: list[Callable[[str], Any]] = []
    if types & {"integer", "number"}:
        readers.append(spellings.number if "number" in types else spellings.integer)
    if "boolean" in types:
        readers.append(spellings.boolean)
    readers += [partial(_from_json, kind) for kind in (list, dict) if _TYPE_NAMES[kind] in types]
    return _in_turn([_reading(read) for read in readers])


def _reading(read: Callable[[str], Any]) -> Convert:
    def convert(value: Any, doubts: Doubts) -> Any:
        if isinstance(value, str):
            try:
                return read(value)
            except spellings.UnclearError as error:
                doubts.append(((), error))
        return value

    return convert


def _as_text(value: Any, doubts: Doubts) -> Any:
    if type(value) is Decimal:  # Unlike a float, it has the digits that were written.
        return str(value)
    whole = type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 2**53)
    return str(int(value)) if whole else value


def _from_json(kind: type, text: str) -> Any:
    value = parsed_or_text(text)
    return value if isinstance(value, kind) else text
