"""How clients reach the server, and who may."""

import asyncio
import hmac
import os
import socket
from typing import Any, TextIO

import anyio
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from chainstay.errors import ChainstayError
from chainstay.listening import host_of, is_loopback, open_port, serve_until


def claim_stdout() -> TextIO:
    """Keeps it for the protocol. Whatever else is printed, as Temporal's core does, goes to standard error."""
    wire = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    return wire


async def over_stdio(server: Server[Any], wire: TextIO) -> None:
    async with stdio_server(stdout=anyio.wrap_file(wire)) as (read, write):
        await server.run(read, write, server.create_initialization_options())


def listen(host: str, port: int, token: str | None) -> socket.socket:
    listener = open_port(host, port, "Choose another --host or --port.")
    if not (token or is_loopback(listener)):
        listener.close()
        raise ChainstayError(
            "invalid_input",
            f"Anyone who can reach {host} could run your flows. Set CHAINSTAY_SERVE_TOKEN to a long random "
            "secret, which clients then send as a bearer token, or leave out --host.",
        )
    return listener


async def over_http(server: Server[Any], listener: socket.socket, token: str | None, stop: asyncio.Event) -> None:
    hosts = [f"{host}{port}" for host in (host_of(listener), "localhost") for port in ("", ":*")]
    security = TransportSecuritySettings(
        # Elsewhere its names are unknown, and the token keeps a web page out.
        enable_dns_rebinding_protection=is_loopback(listener),
        allowed_hosts=hosts,
        allowed_origins=[f"http://{host}" for host in hosts],
    )
    app = server.streamable_http_app(json_response=True, transport_security=security)
    await serve_until(stop, _guarded(app, token) if token else app, listener, grace=1)


def _guarded(app: ASGIApp, token: str) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), token.encode()):
                refusal = PlainTextResponse("Send this server's bearer token.", 401, {"WWW-Authenticate": "Bearer"})
                return await refusal(scope, receive, send)
        return await app(scope, receive, send)

    return guard
