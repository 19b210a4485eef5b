"""Serves an ASGI application on a port, for as long as the command that owns it runs."""

import asyncio
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from chainstay.errors import ChainstayError


def open_port(host: str, port: int, remedy: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        message = f"Cannot listen on {host!r}, port {port}: {error.strerror}. {remedy}"
        raise ChainstayError("invalid_input", message) from None


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def host_of(listener: socket.socket) -> str:
    """As a URL has it. For a port that is open on every address, it is loopback's."""
    host: str = listener.getsockname()[0]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]" if listener.family == socket.AF_INET6 else host


def url_of(listener: socket.socket) -> str:
    return f"http://{host_of(listener)}:{listener.getsockname()[1]}"


async def serve_until(stop: asyncio.Event, app: ASGIApp, listener: socket.socket, *, grace: int) -> None:
    """Requests under way then have `grace` seconds to end. Paths are not logged, since one may hold a token."""
    config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=grace)
    server = _Server(config)
    stopping = asyncio.create_task(stop.wait())
    stopping.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve([listener])


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command handles them, since its worker must stop too."""
        yield
