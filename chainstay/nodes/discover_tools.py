from typing import Any, Literal

from chainstay.nodes.base.mcp_step import McpStep


class DiscoverTools(McpStep):
    """Lists the tools that a connection allows. Output: `tools`."""

    activity = "discover_tools"
    effect = "none"
    outputs = ("tools",)
    standalone = ("connection", "filter")

    type: Literal["discover_tools"] = "discover_tools"
    filter: list[str] | str = []
    """Names or globs; empty means all."""

    def called(self) -> str:
        return "tools/list"

    def value(self, output: Any) -> Any:
        return output["tools"]

    def with_value(self, output: Any, value: Any) -> Any:
        return {"tools": value}
