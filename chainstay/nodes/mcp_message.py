import json
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from chainstay.flow.fields import Names, Spec, Text
from chainstay.nodes.base.claude_step import ClaudeStep, check_distinct
from chainstay.templates.render import uses_data

NO_SERVERS = "no MCP server is given. Add `servers` or `connections`; to prompt Claude with no tools, use `agent`"


class ToolConfiguration(Spec):
    """Which of a server's tools Claude may use."""

    enabled: bool = True
    """`false` offers none."""
    allowed_tools: Names = []
    """Tool names; empty means all."""


class Server(Spec):
    """A remote MCP server, as Anthropic's connector describes one."""

    type: Literal["url"] = "url"
    url: str = Field(min_length=1)
    """Its address."""
    name: Text = Field(min_length=1)
    """A name that no other server of the step has."""
    authorization_token: Text | None = None
    """A bearer token."""
    tool_configuration: ToolConfiguration = ToolConfiguration()
    """By default every tool."""
    read_only: Names = []
    """Tools that you vouch change nothing."""


def parse_servers(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:  # The text is not quoted, since it may hold a token.
        raise ValueError(
            f"the MCP servers are not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}. "
            'Write an array such as [{"url": "https://...", "name": "..."}]'
        ) from None


class McpMessage(ClaudeStep):
    """Sends Claude one prompt, with MCP servers to use, for 120 s a request unless `timeout` says otherwise.

    Output: `text`, `events`, `raw`, `tool_calls`, `usage`, `cost_usd`, `model` and `stop_reason`.
    """

    activity = "mcp_message_stream"
    outputs = ("text", "events", "raw", "tool_calls", "usage", "cost_usd", "model", "stop_reason")
    standalone = (
        *("prompt", "system", "connections", "model", "max_tokens", "max_steps"),
        *("effort", "max_tool_result", "stream", "include_raw", "account"),
    )

    type: Literal["mcp_message"] = "mcp_message"
    servers: list[Server] | str = []
    """In place of `connections`: a list of `{url, name, authorization_token, tool_configuration}`, or its JSON."""
    via: Literal["connector", "worker", "batch"] | None = None
    """Who calls the servers. By default Anthropic's connector for `servers` that are all https; else the worker.

    With `for_each`, `batch` sends the rows through the Message Batches API: half the price, within a day.
    """

    @field_validator("servers", mode="before")
    @classmethod
    def _read_json(cls, written: Any) -> Any:
        """JSON text becomes the list at once, so that its tokens are found and kept out of history."""
        if not isinstance(written, str) or written.startswith("${"):
            return written
        try:
            return parse_servers(written) if written.strip() else []
        except ValueError:
            if uses_data(written):
                return written
            raise

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if not (self.servers or self.connections):
            raise ValueError(NO_SERVERS)
        if self.servers and self.connections:
            raise ValueError("give either `servers` or `connections`, not both")
        if isinstance(self.servers, str) and uses_data(self.servers) and "${" in self.servers:
            raise ValueError("`servers` that data fills in cannot carry a ${VARIABLE}. Write them as a list")
        if isinstance(self.servers, list):
            check_distinct([server.name for server in self.servers], "servers")
        return self

    def target(self) -> str:
        names = [server.name for server in self.servers] if isinstance(self.servers, list) else []
        return f"{super().target()}{' with ' * bool(names)}{', '.join(names)}"

    def time_limit(self) -> float:
        """Through the connector, one call is a whole conversation."""
        through_connector = self.via == "connector" or (self.via is None and not self.connections)
        return self.request_timeout * (self.max_steps if through_connector and isinstance(self.max_steps, int) else 1)
