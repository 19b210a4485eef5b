"""How clients reach the server, and who may."""

import asyncio
import hmac
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import anyio
import uvicorn
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from chainstay.errors import ChainstayError


def claim_stdout() -> TextIO:
    """Keeps it for the protocol. Whatever else is printed, as Temporal's core does, goes to standard error."""
    wire = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    return wire


async def over_stdio(server: Server[Any], wire: TextIO) -> None:
    async with stdio_server(stdout=anyio.wrap_file(wire)) as (read, write):
        await server.run(read, write, server.create_initialization_options())


def listen(host: str, port: int, token: str | None) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (token or ipaddress.ip_address(address[0]).is_loopback):
            raise ChainstayError(
                "invalid_input",
                f"Anyone who can reach {host} could run your flows. Set CHAINSTAY_SERVE_TOKEN to a long random "
                "secret, which clients then send as a bearer token, or leave out --host.",
            )
        return socket.create_server(address, family=family)
    except OSError as error:
        message = f"Cannot listen on {host!r}, port {port}: {error.strerror}. Choose another --host or --port."
        raise ChainstayError("invalid_input", message) from None


def host_of(listener: socket.socket) -> str:
    """As a URL has it."""
    host: str = listener.getsockname()[0]
    return f"[{host}]" if listener.family == socket.AF_INET6 else host


async def over_http(server: Server[Any], listener: socket.socket, token: str | None, stop: asyncio.Event) -> None:
    hosts = [f"{host}{port}" for host in (host_of(listener), "localhost") for port in ("", ":*")]
    security = TransportSecuritySettings(
        # Elsewhere its names are unknown, and the token keeps a web page out.
        enable_dns_rebinding_protection=ipaddress.ip_address(listener.getsockname()[0]).is_loopback,
        allowed_hosts=hosts,
        allowed_origins=[f"http://{host}" for host in hosts],
    )
    app = server.streamable_http_app(json_response=True, transport_security=security)
    config = uvicorn.Config(_guarded(app, token) if token else app, log_config=None, timeout_graceful_shutdown=1)
    web = _Web(config)
    stopping = asyncio.create_task(stop.wait())
    stopping.add_done_callback(lambda _: setattr(web, "should_exit", True))
    await web.serve([listener])


class _Web(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command handles them, since the worker must stop too."""
        yield


def _guarded(app: ASGIApp, token: str) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), token.encode()):
                refusal = PlainTextResponse("Send this server's bearer token.", 401, {"WWW-Authenticate": "Bearer"})
                return await refusal(scope, receive, send)
        return await app(scope, receive, send)

    return guard
