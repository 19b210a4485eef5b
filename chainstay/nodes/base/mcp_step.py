"""What the steps that use one MCP server share."""

from typing import ClassVar

from chainstay.flow.connection import Connection
from chainstay.flow.step import CallStep, Effect


class McpStep(CallStep):
    """A step that makes one request of one MCP server."""

    effect: ClassVar[Effect] = "tools"

    connection: str | Connection
    """A connection's name, a template that gives one, or a connection written here."""

    def called(self) -> str:
        """The tool, or whatever else it asks the server for."""
        raise NotImplementedError

    def target(self) -> str:
        return (
            f"{self.called()} on {self.connection if isinstance(self.connection, str) else self.connection.inline_name}"
        )

    def connections_used(self) -> list[str | Connection]:
        return [self.connection]
