"""What the steps that use one MCP server share."""

from chainstay.flow.connection import Connection
from chainstay.flow.step import CallStep


class McpStep(CallStep):
    connection: str | Connection
    """A connection's name, a template that gives one, or a connection written here."""

    def connections_used(self) -> list[str | Connection]:
        return [self.connection]
