"""The JSON Schema of a flow file and the node reference, both made from the specs."""

import inspect
import json
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from chainstay.flow.connection import Account, Connection, Guardrail, OAuth, RateLimit
from chainstay.flow.model import Flow
from chainstay.flow.step import CallStep, Repeat, Retry, Step
from chainstay.flow.webhook import Webhook
from chainstay.nodes import NODES

_WORDS = {"string": "text", "boolean": "true or false", "array": "list", "object": "mapping"}
_EXAMPLE = """```yaml
steps:                        # a field of the flow
  - id: status                # a field of every step
    type: http
    for_each: "{{ rows }}"    # a field of steps that call
    url: "{{ row.url }}"      # a field of the node type
```"""


def flow_schema() -> dict[str, Any]:
    """It describes what may be written, which is more than the specs hold once they have read it."""
    definitions = _definitions()
    flow = definitions.pop("Flow")
    del definitions["CallStep"]
    # With `if`, an editor reports the mistakes of the type that was meant, and not those of all the others.
    definitions["Step"] = {
        "type": "object",
        "required": ["id", "type"],
        "properties": {"type": {"enum": list(NODES)}},
        "allOf": [
            {
                "if": {"properties": {"type": {"const": name}}, "required": ["type"]},
                "then": {"$ref": f"#/$defs/{spec.__name__}"},
            }
            for name, spec in NODES.items()
        ],
    }
    flow["properties"] |= {"$schema": {"type": "string"}, "mcpServers": flow["properties"]["connections"]}
    flow["required"] = ["steps"]
    connection = definitions["Connection"]["properties"]
    connection["oauth"]["anyOf"].append({"type": "boolean"})
    connection |= {name: {} for name in ("type", "disabled", "autoApprove", "alwaysAllow")}
    # An agent's tool may be a flow's name, and may leave its `type` and `id` to be inferred.
    tools = definitions["Agent"]["properties"]["tools"]
    tools["items"] = {"anyOf": [{"type": "string"}, *tools["items"]["oneOf"]]}
    for each in tools["items"]["anyOf"][1:]:
        definitions[each["$ref"].rpartition("/")[2]]["required"].remove("id")
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **flow, "$defs": definitions}


def node_reference() -> str:
    definitions = _definitions()

    def section(title: str, model: type[BaseModel], without: Iterable[str] = (), note: str = "") -> Iterator[str]:
        yield from (title, "", inspect.cleandoc(model.__doc__ or "") + note, "")
        fields = definitions[model.__name__]
        yield from ("| Field | Type | Default | Meaning |", "|---|---|---|---|")
        for name, field in fields["properties"].items():
            if name not in without:
                required = name in fields.get("required", ()) and (model, name) != (Flow, "name")
                cells = (f"`{name}`", _kind(field), "required" if required else _default(field))
                meaning = " ".join(field.get("description", "").split())
                yield "| " + " | ".join(cell.replace("|", "\\|") for cell in (*cells, meaning)) + " |"
        yield ""

    lines = ["# Node reference", "", _EXAMPLE, ""]
    lines += ["`chainstay schema --markdown` generates this page from the node specs.", ""]
    lines += ["A duration is seconds, or text such as `500ms`, `10m` or `2d`.", ""]
    lines += section("## A flow", Flow)
    lines += section("### Webhook", Webhook)
    lines += section("## Every step", Step)
    lines += section("### Retry", Retry)
    lines += section("## Steps that call", CallStep, Step.model_fields)
    lines += section("### Repeat", Repeat)
    lines += ["## Node types", ""]
    for name, spec in NODES.items():
        if issubclass(spec, CallStep):
            but = f", except {', '.join(f'`{each}`' for each in spec.refused)}" * bool(spec.refused)
            note = f"\n\nIt also takes the fields of [steps that call](#steps-that-call){but}."
            lines += section(f"### `{name}`", spec, CallStep.model_fields, note)
        else:
            lines += section(f"### `{name}`", spec, Step.model_fields)
    lines += section("## Connection", Connection)
    for model in (OAuth, Guardrail, RateLimit):
        lines += section(f"### {model.__name__}", model)
    lines += section("## Account", Account)
    return "\n".join(lines).rstrip()


def _definitions() -> dict[str, Any]:
    models: list[type[BaseModel]] = [Flow, Step, CallStep, *NODES.values()]
    definitions: dict[str, Any] = models_json_schema([(model, "validation") for model in models])[1]["$defs"]
    return definitions


def _kind(field: dict[str, Any]) -> str:
    return " or ".join(dict.fromkeys(_kinds(field)))


def _kinds(field: dict[str, Any]) -> Iterator[str]:
    kind = field.get("type")
    if "anyOf" in field:
        yield from (each for branch in field["anyOf"] for each in _kinds(branch))
    elif "$ref" in field:
        yield field["$ref"].rpartition("/")[2]
    elif "enum" in field:
        yield from (f"`{each}`" for each in field["enum"])
    elif isinstance(kind, list):  # One of flow/fields.py's types, which may be written in several ways.
        yield "duration" if kind == ["number", "string"] else _WORDS[kind[0]]
    elif kind != "null":
        yield _WORDS.get(kind or "", kind or "any")


def _default(field: dict[str, Any]) -> str:
    default = field.get("default")
    if default in (None, "", []) or isinstance(default, dict):
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"
