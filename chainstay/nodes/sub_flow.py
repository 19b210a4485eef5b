from typing import Any, Literal

from chainstay.flow.step import CallStep


class SubFlow(CallStep):
    """Runs another flow from the same folder, as a child workflow. Output: `result`."""

    activity = "chainstay.sub_flow"
    effect = "none"  # Its own steps answer for the flow that it runs.
    outputs = ("result",)
    instant = True
    verbatim = ("flow",)
    refused = ("rows_per_call",)

    type: Literal["flow"] = "flow"
    flow: str
    """Its name."""
    input: dict[str, Any] | str = {}
    """Its input."""
    rows: str | None = None
    """The table that it sees as `rows`."""

    def target(self) -> str:
        return f"flow {self.flow}"

    def flows_used(self) -> list[str]:
        return [self.flow]
