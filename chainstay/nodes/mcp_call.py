from typing import Any, Literal

from chainstay.nodes.base.mcp_step import McpStep


class McpCall(McpStep):
    """Calls one tool. Output: `result` (the structured content, or else the text, parsed if JSON) and `content`."""

    activity = "mcp_call"
    outputs = ("result", "content")
    standalone = ("connection", "tool", "arguments")

    type: Literal["mcp_call"] = "mcp_call"
    tool: str
    """The tool's name."""
    arguments: dict[str, Any] | str = {}
    """Converted by the tool's schema and validated before they are sent."""
    omit_empty: bool = False
    """Leave out optional arguments that are empty text, as well as those whose template gives null."""
