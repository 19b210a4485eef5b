from collections.abc import Iterator
from typing import Any, Literal

from chainstay.flow.blocks import beyond
from chainstay.flow.fields import Condition, Spec
from chainstay.nodes.base.mcp_step import McpStep


class Confirm(Spec):
    """A read-only call that finds out whether a write in doubt was made."""

    tool: str
    """A read-only tool of the step's connection."""
    arguments: dict[str, Any] | str = {}
    """Its arguments, which see what the write's do."""
    found: Condition
    """Sees `result` and `text`. True: the write succeeded. False, once its timeout has passed: it is sent again."""


class McpCall(McpStep):
    """Calls one tool. Output: `result` (the structured content, or else the text, parsed if JSON) and `content`."""

    activity = "mcp_call"
    outputs = ("result", "content")
    verbatim = ("confirm",)
    standalone = ("connection", "tool", "arguments")

    type: Literal["mcp_call"] = "mcp_call"
    tool: str
    """The tool's name."""
    arguments: dict[str, Any] | str = {}
    """Converted by the tool's schema and validated before they are sent."""
    omit_empty: bool = False
    """Leave out optional arguments that are empty text, as well as those whose template gives null."""
    confirm: Confirm | None = None
    """Settles a doubt about this write by looking, with nobody asked."""

    def called(self) -> str:
        return self.tool

    def rest(self, output: Any) -> list[Any]:
        return [] if self.select else beyond(output["result"], output.get("content") or [])

    def templates(self) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
        yield from super().templates()
        if self.confirm:
            names = (*self.call_names(), *["row"] * bool(self.rows_per_call))  # It looks for one row at a time.
            yield "confirm", self.confirm.model_dump(exclude={"found"}), names
            yield "confirm", {"found": self.confirm.found}, (*names, "result", "text")
