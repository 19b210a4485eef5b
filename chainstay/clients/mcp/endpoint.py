"""Where an MCP server is and how to reach it, with every reference already resolved."""

from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit


@dataclass(frozen=True)
class OAuthSettings:
    client_id: str | None = None
    client_secret: str | None = field(default=None, repr=False)
    private_key: str | None = field(default=None, repr=False)
    scopes: tuple[str, ...] = ()
    issuer: str | None = None
    client_metadata_url: str | None = None
    redirect_port: int | None = None
    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"


@dataclass(frozen=True, repr=False)
class Endpoint:
    """`timeout` covers connecting and listing tools, never a call."""

    name: str
    transport: Literal["stdio", "streamable_http", "sse"]
    url: str | None = None
    headers: tuple[tuple[str, str], ...] = ()
    oauth: OAuthSettings | None = None
    command: str | None = None
    args: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    cwd: str | None = None
    timeout: float = 30.0
    max_sessions: int = 16
    declared_as: str = field(default="", compare=False)
    """Names the connection as it was written. `max_sessions` holds over all the endpoints that data makes of it."""
    rejoins: tuple[str, str] | None = None
    """The id and protocol version of a session that an earlier connection opened, to go on in that one."""

    @property
    def has_authorization(self) -> bool:
        in_url = "@" in urlsplit(self.url or "").netloc
        return in_url or any(name.lower() == "authorization" for name, _ in self.headers)

    def __repr__(self) -> str:
        """How messages name the server. The rest of a URL often holds a key."""
        try:
            url = urlsplit(self.url or "")
        except ValueError:
            return repr(self.name)
        host = url.netloc.rpartition("@")[2]
        return f"{self.name!r} ({url.scheme}://{host})" if host else repr(self.name)
