from typing import Any, Literal

from chainstay.nodes.connected import Connected


class McpCall(Connected):
    """Calls one tool. Output: `result` (the structured content, or else the text, parsed if JSON) and `content`."""

    activity = "mcp_call"
    standalone = ("connection", "tool", "arguments")

    type: Literal["mcp_call"] = "mcp_call"
    tool: str
    """The tool's name."""
    arguments: dict[str, Any] | str = {}
    """Converted by the tool's schema and validated before they are sent."""
    omit_empty: bool = False
    """Leave out optional arguments that are empty text, as well as those whose template gives null."""
