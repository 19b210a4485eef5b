"""A flow: what every file format is read into."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field, SerializeAsAny, field_validator
from pydantic.json_schema import SkipJsonSchema

from chainstay.flow.connection import Connections
from chainstay.flow.fields import Columns, Spec, Text
from chainstay.flow.step import HasSteps, Step
from chainstay.flow.webhook import Webhook

Keys = tuple[Any, ...]


class Origin(Spec):
    """Where a flow was read from, for messages and for finding its current connections."""

    path: str
    lines: dict[str, int] = {}
    notes: list[str] = []
    """What in another product's file has no effect, or works differently."""


class Flow(Connections):
    """A chain of steps."""

    name: Text = Field(min_length=1, max_length=200)
    """Also the Temporal workflow type; by default the file's stem."""
    description: str = ""
    """What it does."""
    inputs: dict[str, dict[str, Any]] | None = None
    """A JSON Schema per input, required unless it has a default. Without this section any input is taken."""
    columns: Columns = {}
    """Types for the columns of `--rows`: `string`, `integer`, `number`, `boolean` or `date`."""
    webhook: Webhook | None = None
    """Lets an HTTP request start it."""
    steps: list[SerializeAsAny[Step]] = Field(min_length=1)
    """The steps, in order."""
    output: Any = None
    """By default the output of the last step that ran."""
    remember: dict[str, Any] = {}
    """Values for the next run to see as `state.NAME`. They are stored when a run completes with no failure."""
    max_total_tokens: int | None = Field(default=None, ge=1)
    """A run that uses more of Claude's tokens than this is stopped."""
    max_cost: float | None = Field(default=None, gt=0, le=1e9, allow_inf_nan=False, strict=True)
    """In dollars, at list prices. The run is stopped before a request to Claude that could take it past this."""
    origin: SkipJsonSchema[Origin | None] = None

    @field_validator("webhook", mode="before")
    @classmethod
    def _empty_section(cls, written: Any) -> Any:
        """A bare `webhook:` lacks its `verify`, and must not pass for a flow with no webhook."""
        return {} if written is None else written

    def input_schema(self) -> dict[str, Any]:
        if self.inputs is None:
            return {"type": "object"}
        required = [name for name, schema in self.inputs.items() if "default" not in schema]
        return {"type": "object", "properties": self.inputs, "required": required, "additionalProperties": False}

    @property
    def notes(self) -> list[str]:
        return self.origin.notes if self.origin else []

    @property
    def outermost(self) -> str:
        """The name of the flow whose file has its steps."""
        return self.name

    def path_to(self, step: str) -> str:
        """A step's id, after those of the steps that it is written in."""
        return step

    def place(self, step: str) -> str:
        """Where a step is, as messages say it."""
        step = self.path_to(step)
        if self.origin is None:
            return f"step {step}"
        line = self.origin.lines.get(step)
        return f"{self.origin.path.rpartition('/')[2]}{f':{line}' if line else ''}, step {step}"

    def inside(self, step: Step) -> "InPlaceFlow":
        """The steps that are written in one of its own, as a flow."""
        assert isinstance(step, HasSteps)
        output = {"output": step.output} if "output" in step.model_fields_set else {}
        return InPlaceFlow.model_construct(
            name=in_place_name(self.name, step),
            steps=step.inner_steps(),
            connections=self.connections,
            accounts=self.accounts,
            origin=self.origin,
            top=self.outermost,
            path=self.path_to(step.id),
            **output,
        )

    def family(self) -> "list[Flow]":
        """Itself, and the steps written in place at any depth, as flows."""
        return [self, *(each for step in self.steps if step.inner_steps() for each in self.inside(step).family())]

    def every_step(self, at: Keys = ()) -> "Iterator[tuple[Keys, Flow, Step]]":
        """At any depth, each with the keys that lead to it in the file, and the flow that it belongs to."""
        for index, step in enumerate(self.steps):
            yield (*at, "steps", index), self, step
            if step.inner_steps():
                yield from self.inside(step).every_step((*at, "steps", index))


class InPlaceFlow(Flow):
    """The steps that are written in a step. They run like a sub-flow."""

    top: str
    path: str

    @property
    def outermost(self) -> str:
        return self.top

    def path_to(self, step: str) -> str:
        return f"{self.path}/{step}"


def in_place_name(flow: str, step: Step) -> str:
    return f"{flow}/{step.id}"
