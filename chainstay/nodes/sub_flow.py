from typing import Any, Literal, Self

from pydantic import model_validator

from chainstay.flow.step import HasSteps


class SubFlow(HasSteps):
    """Runs another flow from the same folder, or `steps` that are written in place. Output: `result`."""

    activity = "chainstay.sub_flow"
    effect = "none"  # Its own steps answer for the flow that it runs.
    outputs = ("result",)
    instant = True
    verbatim = ("flow", "steps", "output")
    refused = ("rows_per_call",)

    type: Literal["flow"] = "flow"
    flow: str | None = None
    """Its name."""
    input: dict[str, Any] | str = {}
    """Its input."""
    rows: str | None = None
    """The table that it sees as `rows`."""

    @model_validator(mode="after")
    def _named_or_in_place(self) -> Self:
        if (self.flow is None) == (self.steps is None):
            raise ValueError("give either `flow`, the name of another flow, or `steps`")
        for name in sorted(self.model_fields_set & ({"output"} if self.flow else {"input", "rows"})):
            seen = "A flow has its own" if self.flow else "They see what this step does"
            raise ValueError(f"`{name}` has no effect with `{'flow' if self.flow else 'steps'}`. {seen}")
        return self

    def target(self) -> str:
        return f"flow {self.flow}" if self.flow else f"steps {', '.join(step.id for step in self.inner_steps())}"

    def flows_used(self) -> list[str]:
        return [self.flow] if self.flow else [name for step in self.inner_steps() for name in step.flows_used()]
