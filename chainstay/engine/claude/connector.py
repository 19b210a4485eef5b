"""Which servers may be handed to Anthropic's connector, where no call passes through the gate."""

import re
from dataclasses import dataclass

from chainstay.clients.claude.tools import ConnectorServer
from chainstay.connections import policy
from chainstay.connections.resolve import ResolvedConnection
from chainstay.engine.claude.mcp_servers import McpServer
from chainstay.errors import ChainstayError

_GLOB = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Offered:
    """A server as the connector is told of it, and the connection that it came from."""

    server: ConnectorServer
    connection: ResolvedConnection

    @property
    def write(self) -> bool:
        """The worker never lists these tools, so only the owner's word makes them read-only."""
        return self.server.enabled and any(map(self.may_write, self.server.allowed_tools or ["*"]))

    def may_write(self, tool: str) -> bool:
        allowed = self.server.enabled and policy.matches(tool, list(self.server.allowed_tools) or ["*"])
        return allowed and not policy.matches(tool, self.connection.spec.read_only)


def is_https(connection: ResolvedConnection) -> bool:
    return (connection.endpoint.url or "").lower().startswith("https://")


def offer(server: McpServer, connection: ResolvedConnection) -> Offered:
    lists = [each for each in (server.tools, connection.spec.tools) if each and "*" not in each]
    # Narrowing can be worked out without a listing only from a list of plain names.
    names = next((each for each in lists if not any(map(_GLOB.search, each))), [])
    allowed = [name for name in names if server.allows(connection, name)]
    headers = {name.lower(): value for name, value in connection.endpoint.headers}
    scheme, _, token = headers.pop("authorization", "Bearer").partition(" ")
    enabled = server.enabled and bool(allowed or not lists)
    offered = Offered(
        ConnectorServer(server.name, connection.endpoint.url or "", token or None, enabled, allowed), connection
    )
    spec = connection.spec
    if not is_https(connection):
        obstacle = "it reaches only https servers"
    elif headers or spec.oauth or scheme.lower() != "bearer":
        obstacle = "it sends only a bearer `token`, not other `headers` or `oauth`"
    elif lists and not names:
        obstacle = "its allow-lists take names, not globs"
    elif spec.guardrails or spec.rate_limit:
        obstacle = f"it would bypass the connection's `{'guardrails' if spec.guardrails else 'rate_limit'}`"
    elif offered.write and spec.writes != "allow" and not server.listed:
        obstacle = f"it would bypass `writes: {spec.writes}` for tools that `read_only` does not list"
    else:
        return offered
    raise ChainstayError("blocked", f"Anthropic's connector cannot call {server.name}: {obstacle}. Set `via: worker`.")
