from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from chainstay.flow.step import CallStep, Step
from chainstay.nodes.base.claude_step import ClaudeStep, ToolCall, check_distinct
from chainstay.nodes.http import Http
from chainstay.nodes.script import Script
from chainstay.nodes.sub_flow import SubFlow

_KINDS = {"flow": "flow", "javascript": "script", "url": "http"}
_TOOL_FIELDS = {"id", "type", "name", "timeout", "retry", "select", "fail_when"}


class Described(Step):
    """What makes a step a tool. Its `id` is the tool's name, and its templates see Claude's arguments as `input`."""

    description: str = ""
    """Tells Claude what the tool does. A flow's own is the default."""
    inputs: dict[str, dict[str, Any]] | None = None
    """A JSON Schema per argument, required unless it has a default. A flow's own are the default."""

    @model_validator(mode="after")
    def _no_place_in_the_order(self) -> Self:
        if stray := (self.model_fields_set & CallStep.model_fields.keys()) - _TOOL_FIELDS:
            raise ValueError(f"`{min(stray)}` has no effect on a tool, which runs when Claude calls it")
        return self

    def templates(self) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
        return (each for each in super().templates() if each[0] not in ("description", "inputs"))


class HttpTool(Http, Described):
    """An HTTP request that Claude may make. It gets the body."""


class ScriptTool(Script, Described):
    """A script that Claude may run. It sees its arguments as `input`, and each by its name."""


class FlowTool(SubFlow, Described):
    """Another flow that Claude may run. Its input is Claude's arguments unless `input` says otherwise."""

    flow: str
    """Its name."""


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


class Agent(ClaudeStep):
    """Lets Claude use tools until it has an answer. Each turn and each tool call survives a restart.

    Output: `text`, `data`, `events`, `raw`, `tool_calls`, `usage`, `cost_usd`, `model` and `stop_reason`.
    """

    activity = "chainstay.agent"
    outputs = ("text", "data", "events", "raw", "tool_calls", "usage", "cost_usd", "model", "stop_reason")
    default_timeout = 600
    refused = ("rows_per_call",)
    verbatim = ("tools", "output_schema")
    standalone = (
        *("prompt", "system", "connections", "model", "max_tokens", "max_steps"),
        *("effort", "max_tool_result", "account", "output_schema"),
    )

    type: Literal["agent"] = "agent"
    max_tokens: Annotated[int, Field(ge=1)] | str = 32_000
    """The most tokens in one reply, its thinking included."""
    tools: list[Tool] = []
    """Its own tools: `http`, `script` or `flow` steps, each with a `description` and `inputs`."""
    output_schema: dict[str, Any] | None = None
    """A JSON Schema for the answer, which is validated and given as `data`."""
    via: Literal["batch"] | None = None
    """With `for_each`, `batch` sends the rows through the Message Batches API: half the price, within a day."""

    @model_validator(mode="after")
    def _only_reads_in_a_batch(self) -> Self:
        for tool in self.tools if self.is_batched else ():
            if isinstance(tool, FlowTool) or tool.may_write():
                raise ValueError(f"with `via: batch` every tool must be read-only, and {tool.id} may write")
        return self

    @field_validator("tools")
    @classmethod
    def _named_apart(cls, tools: list[Tool]) -> list[Tool]:
        check_distinct([tool.id for tool in tools], "tools")
        return tools

    @field_validator("output_schema")
    @classmethod
    def _is_a_schema(cls, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        import jsonschema_rs

        try:
            jsonschema_rs.meta.validate({key: value for key, value in (schema or {}).items() if key != "$schema"})
        except jsonschema_rs.ValidationError as error:
            raise ValueError(f"this is not a JSON Schema: {error.message}") from None
        return schema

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

    def part(self, name: str) -> Step:
        tool = next((tool for tool in self.tools if name == f"own:{tool.id}"), None)
        if tool is None:
            return super().part(name)
        policy = tool if "retry" in tool.model_fields_set else self
        return ToolCall(
            id=self.id,
            owner=self,
            tool=tool,
            retry=policy.retry,
            timeout=tool.timeout,
            select=tool.select,
            fail_when=tool.fail_when,
        )
