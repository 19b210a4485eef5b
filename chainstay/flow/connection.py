"""How a file describes an MCP server and a Claude account."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from chainstay import limits
from chainstay.flow.fields import Condition, Duration, Names, Spec, Text
from chainstay.secrets.finding import server_of


class OAuth(Spec):
    """Sign in with OAuth. With no settings the client registers itself."""

    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"
    """`authorization_code` needs `chainstay login`; `client_credentials` needs no person."""
    client_id: Text | None = None
    """A client registered beforehand."""
    client_secret: Text | None = None
    """Its secret."""
    private_key: str | None = None
    """A PEM key that signs the client's assertions, in place of a secret."""
    scopes: Names = []
    """The scopes to ask for; by default those the server names."""
    issuer: str | None = None
    """The authorization server that the client is registered with."""
    client_metadata_url: str | None = None
    """A client id metadata document."""
    redirect_port: int | None = None
    """The loopback port of a registered redirect address."""


class Guardrail(Spec):
    """A rule that stops matching calls, or has a person approve them."""

    tool: str = "*"
    """A tool name or glob."""
    when: Condition = True
    """Sees `arguments` and `annotations`. A rule that cannot be evaluated denies."""
    action: Literal["ask", "deny"]
    """What happens to a matching call."""
    reason: str = ""
    """Shown with the request or the refusal."""


class RateLimit(Spec):
    """One budget across rows, steps, runs and workers."""

    per_second: float = Field(gt=0, allow_inf_nan=False)
    """Calls per second."""
    burst: int = Field(default=1, ge=1)
    """Calls that may go at once after a quiet spell."""


class Connection(Spec):
    """An MCP server, and what may be done with it."""

    description: str = ""
    """A note for readers."""
    system: Text | None = None
    """What the server stands for, such as `production`. `once` keys belong to it; by default, to the address."""
    transport: Literal["streamable_http", "sse", "stdio"] | None = None
    """By default `streamable_http` for a `url` and `stdio` for a `command`."""
    url: str | None = None
    """A remote server."""
    headers: dict[str, Text] = {}
    """Sent with every request."""
    token: Text | None = None
    """A bearer token."""
    oauth: OAuth | None = None
    """`true`, or OAuth settings."""
    command: str | None = None
    """The program of a stdio server."""
    args: list[Text] = []
    """Its arguments."""
    env: dict[str, Text] = {}
    """Its variables. It gets no others but HOME, LOGNAME, PATH, SHELL, TERM and USER."""
    cwd: str | None = None
    """Its working folder."""
    timeout: Duration = Field(default=30, gt=0)
    """For connecting, and for each call unless its step sets one."""
    tools: Names = []
    """The allow-list, as names or globs; empty means all."""
    read_only: Names = []
    """Tools that you vouch change nothing."""
    idempotent: Names = []
    """Tools that you vouch are safe to call twice."""
    trust_hints: bool = True
    """`false` ignores the server's word on that, so that only `read_only` and `idempotent` count."""
    fail_when: Condition | None = None
    """Sees a tool's `result` and `text`. When true, the call failed and had no effect. `false`: errors are flagged."""
    writes: Literal["ask", "allow", "deny"] = "ask"
    """What happens to a call that is not read-only."""
    guardrails: list[Guardrail] = []
    """Rules by tool and arguments."""
    approval_deadline: Duration | None = None
    """An approval that waits this long is denied."""
    notify: str | None = None
    """A flow to start when a call waits for a person."""
    rate_limit: RateLimit | None = None
    """The most calls to make."""
    concurrency: int | None = Field(default=None, ge=1, le=limits.CONCURRENCY)
    """Calls in flight from one worker, over all runs. Without it, writes to a stdio server go one at a time."""
    session: Literal["auto", "run", "shared"] = "auto"
    """When a run gets a session of its own: from its first write, always, or never."""
    max_sessions: int = Field(default=16, ge=1)
    """The most sessions, and so stdio processes, on one worker."""
    active: bool = True
    """`false` refuses every call."""

    @model_validator(mode="before")
    @classmethod
    def _other_spellings(cls, written: Any) -> Any:
        """What `.mcp.json` and desktop clients' files say in other words."""
        if not isinstance(written, dict):
            return written
        # Another client's standing approvals are not taken as ours.
        fields = {key: value for key, value in written.items() if key not in ("autoApprove", "alwaysAllow")}
        transport = fields.pop("type", fields.get("transport"))
        remote = transport in ("http", "streamable-http", "streamableHttp")
        fields["transport"] = "streamable_http" if remote else transport
        if fields.pop("disabled", False):
            fields["active"] = False
        if isinstance(oauth := fields.get("oauth"), bool):
            fields["oauth"] = {} if oauth else None
        elif isinstance(oauth, dict):
            names = {"clientId": "client_id", "clientSecret": "client_secret", "callbackPort": "redirect_port"}
            fields["oauth"] = {names.get(key, key): value for key, value in oauth.items()}
        return {key: value for key, value in fields.items() if value is not None}

    @model_validator(mode="after")
    def _one_address(self) -> Self:
        if bool(self.url) == bool(self.command):
            raise ValueError("give either `url` or `command`")
        if self.transport and (self.transport == "stdio") != bool(self.command):
            raise ValueError(f"the transport {self.transport} needs a `{'url' if self.command else 'command'}`")
        if self.command and (self.token or self.headers or self.oauth):
            raise ValueError("a stdio server takes its credentials in `env`, not `token`, `headers` or `oauth`")
        if self.url and not self.url.lower().startswith(("http://", "https://", "${", "{{")):
            raise ValueError("`url` must start with http:// or https://")
        return self

    @property
    def inline_name(self) -> str:
        """The name of a connection that is written inside a step: its host and port, or its program."""
        return server_of(self.address(), ("url",)).rpartition("/")[2]

    def address(self) -> dict[str, Any]:
        """The fields that say where the server is. They may hold templates and secrets."""
        return self.model_dump(include={"url", "headers", "token", "oauth", "command", "args", "env", "cwd"})


class Account(Spec):
    """Credentials for Claude."""

    api_key: str | None = None
    """By default ANTHROPIC_API_KEY."""
    base_url: str | None = None
    """By default ANTHROPIC_BASE_URL, or Anthropic's own."""


class Connections(Spec):
    """The connections file. A flow may have the same fields."""

    connections: dict[str, Connection] = Field(default={}, validation_alias=AliasChoices("connections", "mcpServers"))
    """MCP servers by name. `mcpServers` is another name for this section."""
    accounts: dict[str, Account] = {}
    """Claude credentials by name."""
    on_failure: Text | None = None
    """A flow to start when a run fails, or completes with failed rows. A flow's own, even null, outranks the file's."""
