from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from chainstay.flow.step import CallStep
from chainstay.nodes.http import Http
from chainstay.nodes.prompted import Prompted
from chainstay.nodes.script import Script
from chainstay.nodes.sub_flow import SubFlow

_KINDS = {"flow": "flow", "javascript": "script", "url": "http"}


class Described(CallStep):
    """What makes a step a tool. Its `id` is the tool's name, and its templates see Claude's arguments as `input`."""

    verbatim = ("description", "inputs", "javascript", "flow")

    description: str = ""
    """Tells Claude what the tool does. A flow's own is the default."""
    inputs: dict[str, dict[str, Any]] | None = None
    """A JSON Schema per argument, required unless it has a default. A flow's own are the default."""


class HttpTool(Described, Http):
    """An HTTP request that Claude may make."""


class ScriptTool(Described, Script):
    """A script that Claude may run. It sees its arguments as `input`, and each by its name."""


class FlowTool(Described, SubFlow):
    """Another flow that Claude may run. Its input is Claude's arguments unless `input` says otherwise."""


def _completed(written: Any) -> Any:
    """A flow's name is enough, and a tool's `name` serves as its `id`."""
    fields = {"flow": written} if isinstance(written, str) else written
    if not isinstance(fields, dict):
        return fields
    implied = {
        "id": fields.get("name") or fields.get("flow"),
        "type": next((kind for field, kind in _KINDS.items() if field in fields), None),
    }
    return {name: value for name, value in implied.items() if value} | fields


Tool = Annotated[HttpTool | ScriptTool | FlowTool, Field(discriminator="type"), BeforeValidator(_completed)]


class Agent(Prompted):
    """Lets Claude use tools until it has an answer. Each turn and each tool call survives a restart.

    Output: `text`, `data`, `events`, `raw`, `tool_calls`, `usage`, `model` and `stop_reason`.
    """

    activity = "agent"
    verbatim = ("tools", "output_schema")
    standalone = ("prompt", "system", "connections", "model", "max_tokens", "max_steps", "account")

    type: Literal["agent"] = "agent"
    tools: list[Tool] = []
    """Its own tools: `http`, `script` or `flow` steps, each with a `description` and `inputs`."""
    output_schema: dict[str, Any] | None = None
    """A JSON Schema for the answer, which is validated and given as `data`."""

    def value(self, output: Any) -> Any:
        return output["text" if self.output_schema is None else "data"]

    def with_value(self, output: Any, value: Any) -> Any:
        return {**output, "text" if self.output_schema is None else "data": value}

    def templates(self) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
        yield from super().templates()
        for tool in self.tools:
            for _, value, _ in tool.templates():
                yield "tools", value, (*self.call_names(), "input")

    def flows_used(self) -> list[str]:
        return [name for tool in self.tools for name in tool.flows_used()]
