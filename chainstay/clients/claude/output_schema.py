"""Asks for an answer that fits a JSON Schema, and reads it. The API enforces only some schemas, and only in part."""

import re
from functools import lru_cache
from typing import Any

from chainstay import limits
from chainstay.clients.claude.reply import Json
from chainstay.json_schema.repair import resolve
from chainstay.json_schema.schema import Schema
from chainstay.json_values import as_text, dumps, loads

_LITERALS = ("enum", "const")
_CHOICES = ("anyOf", "oneOf")
_SHAPE = {"type", "properties", "additionalProperties", "required", "items", *_LITERALS, *_CHOICES}
_UNSAID = {*_SHAPE, "title", "description", "definitions"}
_BEYOND = {"allOf", "prefixItems", "patternProperties", "if", "dependentSchemas", "dependencies"}
_MOST_NODES = 2000
# The API's limits for a whole schema.
_MOST_OPTIONAL = 24
_MOST_UNIONS = 16


class _NotStrictError(Exception):
    """The API would refuse this schema, or closing it would rule out answers that it allows."""


def with_schema(body: Json, schema: Json) -> Json:
    """The request, asking for this schema: as structured output where the API can express it, or else in words."""
    try:
        wanted = {"format": {"type": "json_schema", "schema": _Strict(schema).node(schema, 0)}}
    except _NotStrictError:
        return with_schema_in_words(body, schema)
    return body | {"output_config": body.get("output_config", {}) | wanted}


def with_schema_in_words(body: Json, schema: Json) -> Json:
    wish = f"Your final answer must be only JSON that fits this JSON Schema:\n{as_text(schema)}"
    return body | {"system": f"{body.get('system', '')}\n\n{wish}".lstrip()}


def read_answer(text: str, schema: Json) -> tuple[Any, str]:
    """The data, and what is wrong with it, if anything."""
    fenced = re.fullmatch(r"```\w*\n(.*)```", text.strip(), re.DOTALL)
    try:
        data = loads(fenced[1] if fenced else text)
    except ValueError as error:
        return None, f"It is not JSON: {error}."
    return data, " ".join(_compiled(dumps(schema)).problems(data))


@lru_cache(100)
def _compiled(schema: bytes) -> Schema:
    return Schema(loads(schema))


class _Strict:
    """Closes objects, inlines references, and moves the bounds that the API refuses into descriptions."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._nodes = self._optional = self._unions = 0

    def node(self, node: Any, depth: int) -> Json:
        self._nodes += 1
        _need(isinstance(node, dict) and not node.keys() & _BEYOND)
        _need(depth <= limits.NESTING and self._nodes <= _MOST_NODES)
        if "$ref" in node:
            _need(not node.keys() & _SHAPE)
            target = (resolve(self._root, node["$ref"]) or ((), None))[1]
            beside = {key: value for key, value in node.items() if key != "$ref"}
            return self.node(isinstance(target, dict) and target | beside, depth + 1)
        out = self._shape(node, depth)
        self._unions += "anyOf" in out or isinstance(out.get("type"), list)
        _need(self._optional <= _MOST_OPTIONAL and self._unions <= _MOST_UNIONS)
        rest = {key: value for key, value in node.items() if key not in _UNSAID and key[:1] != "$"}
        description = f"{node.get('description', '')} {as_text(rest) if rest else ''}".strip()
        return out | {key: text for key, text in (("title", node.get("title")), ("description", description)) if text}

    def _shape(self, node: Json, depth: int) -> Json:
        """The API takes choices, plain literals or a type, but no two of them side by side."""
        if choices := node.get("anyOf") or node.get("oneOf"):
            _need(len(node.keys() & _SHAPE) == 1)
            return {"anyOf": [self.node(each, depth + 1) for each in choices]}
        if literals := {key: node[key] for key in _LITERALS if key in node}:
            values = [node["const"]] if "const" in node else node["enum"]
            _need(values and len(literals) == 1 and not any(isinstance(value, dict | list) for value in values))
            return literals
        kinds = node.get("type", "object" if "properties" in node else "")
        _need(kinds)
        out = {"type": kinds}
        if "object" in kinds:
            properties, required = node.get("properties") or {}, node.get("required", [])
            _need(properties and not node.get("additionalProperties") and set(required) <= set(properties))
            self._optional += len(properties) - len(required)
            out["properties"] = {name: self.node(each, depth + 1) for name, each in properties.items()}
            out |= {"additionalProperties": False, **({"required": required} if required else {})}
        if "array" in kinds:
            out["items"] = self.node(node.get("items"), depth + 1)
        return out


def _need(condition: object) -> None:
    if not condition:
        raise _NotStrictError
