"""Turns a connection as written into one that can be dialled, on the worker that makes the call."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from chainstay.clients.headers import checked_header
from chainstay.clients.mcp.endpoint import Endpoint, OAuthSettings
from chainstay.errors import ChainstayError
from chainstay.flow.connection import Connection
from chainstay.json_values import as_text, digest, dumps
from chainstay.secrets.finding import carries_credentials, find_credentials
from chainstay.templates.render import Scope, render, render_text, render_url, uses_data


@dataclass(frozen=True)
class ResolvedConnection:
    """A connection with its templates and credentials filled in."""

    name: str
    spec: Connection
    endpoint: Endpoint
    key: str
    """What its rate limit is kept under."""


def rate_limit_key(name: str, connection: Connection) -> str:
    """The name and the address as written, less its credentials, so that every worker and command agrees on it."""
    return f"{name}@{_address_key(connection.url, connection.command, tuple(connection.args))}"


@lru_cache(maxsize=1024)
def _address_key(url: str | None, command: str | None, args: tuple[str, ...]) -> str:
    address = {"url": url, "command": command, "args": list(args)}
    text = dumps(address).decode()
    for _, secret in find_credentials({"connection": address}):
        text = text.replace(secret, "")
    return digest(re.sub(r"\$\{secret:[0-9a-f]+\}", "", text).encode())[:12]


def resolve(name: str, connection: Connection, scope: Scope) -> ResolvedConnection:
    if not connection.active:
        raise ChainstayError("blocked", f"The connection {name!r} has `active: false`, so it takes no calls.")
    receivers = (connection.command, connection.oauth and connection.oauth.issuer)
    if any(each and uses_data(each) for each in receivers) and carries_credentials(connection.address()):
        raise ChainstayError(
            "blocked", f"{name} carries a credential, so data may not choose its `command` or `issuer`. Write it out."
        )
    headers = render_headers(connection.headers, scope)
    if connection.token and (token := render_text(connection.token, scope).strip()):
        headers |= render_headers({"Authorization": "Bearer {{ token }}"}, {"token": token})
    oauth = None
    if connection.oauth:
        settings = render(connection.oauth.model_dump(), scope)
        oauth = OAuthSettings(**{**settings, "scopes": tuple(settings["scopes"])})
    key = rate_limit_key(name, connection)
    endpoint = Endpoint(
        name=name,
        transport=connection.transport or ("stdio" if connection.command else "streamable_http"),
        url=render_address(connection.address(), scope) if connection.url else None,
        headers=tuple(headers.items()),
        oauth=oauth,
        command=render_text(connection.command, scope) or None,
        args=tuple(render_text(argument, scope) for argument in connection.args),
        env=tuple((key, render_text(value, scope)) for key, value in connection.env.items()),
        cwd=render_text(connection.cwd, scope) or None,
        timeout=connection.timeout,
        max_sessions=connection.max_sessions,
        declared_as=key,
    )
    return ResolvedConnection(name, connection, endpoint, key)


def render_address(request: dict[str, Any], scope: Scope) -> str:
    """The request's URL. If it carries a credential, data has no say in where it goes."""
    written, *templated = re.split(r"\{[{%]", request["url"], maxsplit=1)
    fixed = not templated or re.match(r"https?://[^/?#]+[/?#]", render_text(written, scope), re.IGNORECASE)
    if not fixed and carries_credentials(request):
        raise ChainstayError(
            "blocked",
            "This URL carries a credential, so data may not choose its server. Write the scheme, host and port out, "
            "or as ${NAME}, followed by a `/`, and put templates after that.",
        )
    url = render_url(request["url"], scope).strip()
    if not url.lower().startswith(("http://", "https://")):
        raise ChainstayError("invalid_arguments", "The URL does not start with http:// or https://.")
    return url


def render_headers(written: dict[str, str], scope: Scope) -> dict[str, str]:
    rendered = render(written, scope)
    return {name: checked_header(name, as_text(value)) for name, value in rendered.items() if value is not None}
