from typing import Literal

from chainstay.nodes.base.mcp_step import McpStep


class McpResource(McpStep):
    """Reads a resource. Output: `result` (one text, parsed if JSON; otherwise the contents) and `contents`."""

    activity = "chainstay.mcp_resource"
    effect = "none"
    faked = True
    outputs = ("result", "contents")

    type: Literal["mcp_resource"] = "mcp_resource"
    uri: str
    """The resource."""

    def called(self) -> str:
        return "resources/read"
