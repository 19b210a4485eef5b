"""Makes a validator from whatever schema a server sends, by dropping the parts that cannot be checked."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar
from urllib.parse import unquote

import jsonschema_rs

Path = tuple[str | int, ...]
Members = TypeVar("Members", list[Any], dict[str, Any])

_DRAFTS = (
    "https://json-schema.org/draft/2020-12/schema",
    "http://json-schema.org/draft-07/schema#",
    "http://json-schema.org/draft-04/schema#",
)
_NAMED = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples")
_REPAIRS = 200


def usable(schema: dict[str, Any]) -> tuple[dict[str, Any], jsonschema_rs.Validator]:
    """The schema as it will be enforced, and its validator."""
    # Servers often name no draft, the wrong one, or one that does not exist.
    for candidate in (schema, *({**schema, "$schema": draft} for draft in _DRAFTS)):
        try:
            return candidate, _validator(candidate)
        except ValueError:
            continue
    repaired = copy.deepcopy(schema)
    if "json-schema.org/draft" not in str(repaired.get("$schema")):
        repaired.pop("$schema", None)
    for path in list(_dangling(repaired, repaired, ())):
        _drop(repaired, path)
    for _ in range(_REPAIRS):
        try:
            return repaired, _validator(repaired)
        except ValueError as error:
            if not _drop(repaired, getattr(error, "instance_path", ())):
                break
    least = {"required": sorted({name for name in members(schema, "required", list) if isinstance(name, str)})}
    return least, _validator(least)


def members(node: dict[str, Any], keyword: str, kind: type[Members]) -> Members:
    """The keyword's list or object. What the draft ignores has not been checked, and may be anything."""
    found = node.get(keyword)
    return found if isinstance(found, kind) else kind()


def pointer(path: Sequence[str | int]) -> str:
    return "#" + "".join("/" + str(part).replace("~", "~0").replace("/", "~1") for part in path)


def resolve(root: Any, reference: object) -> tuple[Path, Any] | None:
    """Where a `$ref` of the form `#/a/b` leads, and what is there."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    path = tuple(part.replace("~1", "/").replace("~0", "~") for part in unquote(reference).split("/")[1:])
    nodes = _along(root, path)
    return (path, nodes[-1]) if len(nodes) > len(path) else None


def _validator(schema: dict[str, Any]) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for(schema, validate_formats=False, offline=True)


def _along(root: Any, path: Sequence[str | int]) -> list[Any]:
    """The root and each value on the path, as far as the path exists."""
    nodes = [root]
    for part in path:
        try:
            nodes.append(nodes[-1][int(part) if isinstance(nodes[-1], list) else str(part)])
        except (LookupError, TypeError, ValueError):
            break
    return nodes


def _dangling(root: Any, node: Any, path: Path) -> Iterator[Path]:
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from _dangling(root, item, (*path, index))
    elif isinstance(node, dict):
        for key, item in node.items():
            if key == "$ref" and not resolve(root, item):
                yield (*path, key)
            elif key in _NAMED and isinstance(item, dict):
                for name, child in item.items():
                    yield from _dangling(root, child, (*path, key, name))
            elif key not in _DATA:
                yield from _dangling(root, item, (*path, key))


def _drop(root: Any, path: Sequence[str | int]) -> bool:
    """Removes the keyword at `path` so that the schema only gets looser. False if there is none."""
    nodes = _along(root, path)
    if not path or len(nodes) <= len(path):
        return False
    depth = 0
    while True:
        node, keyword = nodes[depth], str(path[depth])
        inner = nodes[depth + 1]
        step = 2 if keyword in _NAMED or isinstance(inner, list) else 1
        within = depth + step < len(path) and isinstance(nodes[depth + step], dict)
        # Loosening what is inside `not`, `if` or one branch of `oneOf` would refuse more.
        if keyword == "oneOf":
            node.setdefault("anyOf", node.pop(keyword))
        if within and keyword not in ("not", "if"):
            depth += step
            continue
        if keyword in _NAMED and keyword != "patternProperties" and isinstance(inner, dict) and depth + 1 < len(path):
            inner[str(path[depth + 1])] = {}
            return True
        node.pop("anyOf" if keyword == "oneOf" and node["anyOf"] is inner else keyword, None)
        if keyword in ("$ref", "properties", "patternProperties"):
            node.pop("additionalProperties", None)
            node.pop("unevaluatedProperties", None)
        return True
