"""Form fields made from JSON Schemas: a flow's inputs, a server's question, and the cells that may be corrected."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from starlette.datastructures import FormData

from chainstay.errors import ChainstayError
from chainstay.json_values import MISSING, as_text, dumps, loads
from chainstay.web.bodies import text

Kind = Literal["text", "long", "number", "date", "choice", "choices", "json"]
_PREFIX = "field."


@dataclass
class Field:
    name: str
    kind: Kind
    label: str
    hint: str = ""
    required: bool = False
    default: Any = MISSING
    choices: dict[str, tuple[Any, str]] = field(default_factory=dict)
    """For the text that each is sent as, its value and its label."""

    @property
    def key(self) -> str:
        return _PREFIX + self.name

    @property
    def shown(self) -> str:
        return "" if self.default is MISSING else self.text_of(self.default)

    def text_of(self, value: Any) -> str:
        return dumps(value, indent=2).decode() if self.kind == "json" and value is not None else as_text(value)

    def is_ticked(self, choice: str) -> bool:
        return isinstance(self.default, list) and choice in map(as_text, self.default)

    def value_of(self, typed: str) -> Any:
        """Anything but JSON and choices stays text, which the schema converts as it does a cell or an `-i` value."""
        if self.kind != "json":
            return self.choices[typed][0] if typed in self.choices else typed
        try:
            return loads(typed)
        except ValueError as error:
            raise ChainstayError("invalid_input", f"{self.label} is not valid JSON: {error}.") from None

    def read(self, form: FormData) -> Any:
        """MISSING if it was left empty and may be."""
        if self.kind == "choices":
            ticked = [self.value_of(each) for each in form.getlist(self.key) if isinstance(each, str)]
            return ticked if ticked or self.required or self.default is not MISSING else MISSING
        typed = text(form, self.key)
        if self.key not in form or typed == self.shown:
            return self.default
        return self.value_of(typed) if typed or self.kind in ("text", "long") else self.default


def field_for(name: str, schema: Any, *, required: bool = False) -> Field:
    schema = schema if isinstance(schema, dict) else {}
    branches = [each for each in _listed(schema.get("anyOf")) if isinstance(each, dict) and each.get("type") != "null"]
    schema = branches[0] | schema if len(branches) == 1 else schema  # One type, which may also be null.
    types = [each for each in _listed(schema.get("type")) if each != "null"]
    choices = _choices(schema.get("items") if types == ["array"] else schema)
    if types == ["boolean"] and not choices:
        choices = {"true": (True, "Yes"), "false": (False, "No")}
    default = schema.get("default", MISSING)
    label, hint = as_text(schema.get("title")) or name, as_text(schema.get("description"))
    kind: Kind = ("choices" if types == ["array"] else "choice") if choices else _kind(schema, types, default)
    return Field(name, kind, label, hint, required and default is MISSING, default, choices)


def fields_for(properties: Any, required: Collection[str]) -> list[Field]:
    named: Mapping[str, Any] = properties if isinstance(properties, dict) else {}
    return [field_for(name, schema, required=name in required) for name, schema in named.items()]


def read_fields(fields: list[Field], form: FormData) -> dict[str, Any]:
    return {each.name: value for each in fields if (value := each.read(form)) is not MISSING}


def _kind(schema: dict[str, Any], types: list[Any], default: Any) -> Kind:
    if "object" in types or "array" in types or (not types and isinstance(default, dict | list)):
        return "json"
    if types in (["integer"], ["number"]):
        return "number"
    if schema.get("format") == "date":
        return "date"
    return "long" if isinstance(default, str) and ("\n" in default or len(default) > 80) else "text"


def _choices(schema: Any) -> dict[str, tuple[Any, str]]:
    if not isinstance(schema, dict):
        return {}
    branches = _listed(schema.get("oneOf") or schema.get("anyOf"))
    if branches and all(isinstance(each, dict) and "const" in each for each in branches):
        pairs = [(each["const"], each.get("title")) for each in branches]
    else:
        names = dict(enumerate(_listed(schema.get("enumNames"))))
        pairs = [(value, names.get(at)) for at, value in enumerate(_listed(schema.get("enum")))]
    return {as_text(value): (value, as_text(title) or as_text(value)) for value, title in pairs if value is not None}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
