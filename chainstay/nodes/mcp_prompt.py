from typing import Any, Literal

from chainstay.nodes.base.mcp_step import McpStep


class McpPrompt(McpStep):
    """Gets one of a server's prompts. Output: `result` (its `messages` and `description`) and their `text`."""

    activity = "chainstay.mcp_prompt"
    effect = "none"
    faked = True
    outputs = ("result", "text")

    type: Literal["mcp_prompt"] = "mcp_prompt"
    prompt: str
    """The prompt's name."""
    arguments: dict[str, Any] = {}
    """Sent as text; a null is left out."""

    def called(self) -> str:
        return f"prompts/get {self.prompt}"
