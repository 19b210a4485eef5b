"""Asks for an answer that fits a JSON Schema, and reads it. The API enforces only some schemas, and only in part."""

import re
from typing import Any

from chainstay import limits
from chainstay.clients.claude.reply import Json
from chainstay.json_schema.repair import resolve
from chainstay.json_schema.schema import Schema
from chainstay.json_values import as_text, loads

_KEPT = ("type", "enum", "const", "required", "title")
_STRUCTURE = ("properties", "additionalProperties", "items", "anyOf", "oneOf", "description", "definitions")
_BEYOND = {"allOf", "prefixItems", "patternProperties", "if", "dependentSchemas", "dependencies"}
_MOST_NODES = 2000


class _NotStrictError(Exception):
    """Closing this schema would rule out answers that it allows."""


def with_schema(body: Json, schema: Json) -> Json:
    """The request, asking for this schema: as structured output where the API can express it, or else in words."""
    try:
        return body | {"output_config": {"format": {"type": "json_schema", "schema": _Strict(schema).node(schema, 0)}}}
    except _NotStrictError:
        wish = f"Your final answer must be only JSON that fits this JSON Schema:\n{as_text(schema)}"
        return body | {"system": f"{body.get('system', '')}\n\n{wish}".lstrip()}


def read_answer(text: str, schema: Json) -> tuple[Any, str]:
    """The data, and what is wrong with it, if anything."""
    fenced = re.fullmatch(r"```\w*\n(.*)```", text.strip(), re.DOTALL)
    try:
        data = loads(fenced[1] if fenced else text)
    except ValueError as error:
        return None, f"It is not JSON: {error}."
    return data, " ".join(Schema(schema).problems(data))


class _Strict:
    """Closes objects, inlines references, and moves the bounds that the API refuses into descriptions."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._count = 0

    def node(self, node: Any, depth: int) -> Json:
        self._count += 1
        if not isinstance(node, dict) or node.keys() & _BEYOND or depth > limits.NESTING or self._count > _MOST_NODES:
            raise _NotStrictError
        if "$ref" in node:
            return self.node((resolve(self._root, node["$ref"]) or ((), None))[1], depth + 1)
        out = {key: node[key] for key in _KEPT if key in node}
        kinds = node.get("type", "object" if "properties" in node else "")
        if choices := node.get("anyOf") or node.get("oneOf"):
            out["anyOf"] = [self.node(each, depth + 1) for each in choices]
        elif not (kinds or "enum" in node or "const" in node):
            raise _NotStrictError
        if "object" in kinds:
            properties = node.get("properties") or {}
            if not properties or node.get("additionalProperties") or set(out.get("required", ())) - set(properties):
                raise _NotStrictError
            out["properties"] = {name: self.node(each, depth + 1) for name, each in properties.items()}
            out |= {"type": kinds, "additionalProperties": False}
        if "array" in kinds:
            out["items"] = self.node(node.get("items"), depth + 1)
        rest = {key: value for key, value in node.items() if key not in (*_KEPT, *_STRUCTURE) and key[:1] != "$"}
        description = f"{node.get('description', '')} {as_text(rest) if rest else ''}".strip()
        return out | ({"description": description} if description else {})
