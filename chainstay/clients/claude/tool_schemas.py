"""Rewrites any tool's input schema as one that the API accepts, and arguments written for that one back again.

The result only guides the model, and may be looser: arguments are still checked against the server's own schema.
"""

from typing import Any

import jsonschema_rs

from chainstay import limits
from chainstay.clients.claude.names import fingerprinted, is_plain
from chainstay.clients.claude.reply import Json
from chainstay.exact_json import encode
from chainstay.json_schema.repair import Path, resolve

_WRAPPER = "value"
_COMBINATORS = ("allOf", "anyOf", "oneOf")
_ONE_SCHEMA = (
    *("items", "contains", "unevaluatedItems", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("not", "if", "then", "else", "contentSchema"),
)
_DROPPED = ("definitions", "dependencies", "additionalItems", "id")


def api_schema(schema: Any) -> Json:
    """Draft 2020-12, with an object at the root, no combinator there, and plain property names."""
    return _Rewrite(schema).schema


def original_arguments(schema: Any, arguments: Json) -> Any:
    """What the tool with this `schema` should get, when the model wrote `arguments` for `api_schema(schema)`."""
    rewrite = _Rewrite(schema)
    restored = _renamed(arguments, rewrite.originals)
    return restored.get(_WRAPPER, restored) if rewrite.wrapped else restored


def _renamed(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {names.get(key, key): _renamed(item, names) for key, item in value.items()}
    return [_renamed(item, names) for item in value] if isinstance(value, list) else value


class _Rewrite:
    def __init__(self, source: Any) -> None:
        self.originals: dict[str, str] = {}
        self._source = source
        self._definitions: Json = {}
        self._names: dict[Path, str] = {}
        self._pending: list[tuple[str, Any]] = []
        self._flattened: dict[str, Json | None] = {}

        root = self._node(source, 0)
        while self._pending:
            name, target = self._pending.pop()
            self._definitions[name] = self._node(target, 0)
        flat = self._flat(root, 0)
        self.wrapped = flat is None
        if flat is None:
            flat = {"properties": {_WRAPPER: root}, "required": [_WRAPPER]}
        self.schema: Json = {"properties": {}, **flat, "type": "object"}
        if self._definitions:
            self.schema["$defs"] = self._definitions

    def _node(self, node: Any, depth: int) -> Json:
        if not isinstance(node, dict) or depth > limits.NESTING:
            return {"not": {}} if node is False else {}
        out: Json = {}
        for key, value in node.items():
            if key == "$ref":
                out |= self._reference(value)
            elif key.startswith("$") or key in _DROPPED:
                continue
            elif key in (*_COMBINATORS, "prefixItems", "items") and isinstance(value, list):
                if value:
                    out["prefixItems" if key == "items" else key] = [self._node(each, depth + 1) for each in value]
            elif key in _ONE_SCHEMA:
                out[key] = value if isinstance(value, bool) else self._node(value, depth + 1)
            elif key in ("properties", "dependentSchemas", "patternProperties") and isinstance(value, dict):
                rename = str if key == "patternProperties" else self._key
                out[key] = {rename(name): self._node(each, depth + 1) for name, each in value.items()}
            elif key == "required" and isinstance(value, list):
                out[key] = list(dict.fromkeys(self._key(name) for name in value if isinstance(name, str)))
            elif jsonschema_rs.meta.is_valid({key: value}):
                out[key] = value
        return out

    def _key(self, key: str) -> str:
        if is_plain(key, dots=True):
            return key
        # The fingerprint lets the way back rename at any depth without mistaking a key of free-form data for it.
        name = fingerprinted(key, key)
        self.originals[name] = key
        return name

    def _reference(self, reference: object) -> Json:
        """Every target moves into `$defs`, since the rewrite may rename or remove the place where it stood."""
        found = resolve(self._source, reference)
        if found is None:
            return {}
        path, target = found
        if path not in self._names:
            name = str(path[-1]) if path else "root"
            if not is_plain(name) or name in self._names.values():
                name = fingerprinted(name, path)
            self._names[path] = name
            self._pending.append((name, target))
        return {"$ref": f"#/$defs/{self._names[path]}"}

    def _flat(self, node: Json, depth: int) -> Json | None:
        """The objects that `node` allows, described without combinators. None if it allows no object."""
        kinds = node.get("type", "object")
        if "object" not in ([kinds] if isinstance(kinds, str) else kinds):
            return None
        own = {key: value for key, value in node.items() if key not in (*_COMBINATORS, "$ref")}
        if own == node or depth > limits.NESTING:
            return own
        parts: list[Json | None] = [self._flat(each, depth + 1) for each in node.get("allOf", ())]
        if name := node.get("$ref", "").removeprefix("#/$defs/"):
            if name not in self._flattened:
                self._flattened[name] = {}  # what a definition that includes itself finds
                self._flattened[name] = self._flat(self._definitions[name], depth + 1)
            parts.append(self._flattened[name])
        for key in ("anyOf", "oneOf"):
            if key in node:
                choices = [flat for each in node[key] if (flat := self._flat(each, depth + 1)) is not None]
                parts.append(_either(choices) if choices else None)
        present = [part for part in parts if part is not None]
        if len(present) < len(parts):
            return None
        merged = own | _merged([own, *present], "allOf")
        merged["required"] = list(dict.fromkeys(key for part in (own, *present) for key in part.get("required", ())))
        return merged


def _either(choices: list[Json]) -> Json:
    required = [choice.get("required", []) for choice in choices]
    merged = _merged(choices, "anyOf")
    merged["required"] = [name for name in required[0] if all(name in names for names in required)]
    if len(choices) > 1:
        forms = "; ".join(dict.fromkeys(map(_form, choices)))
        merged["description"] = f"{merged.get('description', '')} Use one of these forms: {forms}.".strip()
    return merged


def _form(choice: Json) -> str:
    properties, required = choice.get("properties", {}), choice.get("required", ())
    words = []
    for name in dict.fromkeys([*required, *properties]):
        fixed = f" = {encode(properties[name]['const'])}" if "const" in properties.get(name, {}) else ""
        words.append(f"{name}{fixed}{'' if name in required else ' (optional)'}")
    return f"({', '.join(words)})"


def _merged(parts: list[Json], combinator: str) -> Json:
    """The properties and descriptions of all the parts. A property that they describe differently gets `combinator`."""
    versions: dict[str, list[Json]] = {}
    for part in parts:
        for name, schema in part.get("properties", {}).items():
            if schema not in versions.setdefault(name, []):
                versions[name].append(schema)
    properties = {name: each[0] if len(each) == 1 else {combinator: each} for name, each in versions.items()}
    description = " ".join(dict.fromkeys(part["description"] for part in parts if part.get("description")))
    return {"properties": properties, **({"description": description} if description else {})}
