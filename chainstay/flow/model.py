"""A flow: what every file format is read into."""

from typing import Any

from pydantic import Field, SerializeAsAny, field_validator
from pydantic.json_schema import SkipJsonSchema

from chainstay.flow.connection import Connections
from chainstay.flow.fields import Columns, Spec, Text
from chainstay.flow.step import Step
from chainstay.flow.webhook import Webhook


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

    def place(self, step: str) -> str:
        """Where a step is, as messages say it."""
        if self.origin is None:
            return f"step {step}"
        line = self.origin.lines.get(step)
        return f"{self.origin.path.rpartition('/')[2]}{f':{line}' if line else ''}, step {step}"
