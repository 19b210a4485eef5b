from typing import Literal

from chainstay.nodes.connected import Connected


class McpResource(Connected):
    """Reads a resource. Output: `result` (one text, parsed if JSON; otherwise the contents) and `contents`."""

    activity = "mcp_resource"

    type: Literal["mcp_resource"] = "mcp_resource"
    uri: str
    """The resource."""
