"""The sockets under the MCP and Claude SDKs. They are aiohttp's, which costs half as much a call as httpx2's own."""

import select
import socket
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from ssl import SSLContext
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import aiohttp
import anyio
import httpx2
from aiohttp.abc import AbstractStreamWriter
from aiohttp.connector import Connection
from aiohttp.typedefs import LooseHeaders
from yarl import URL

from chainstay.clients.mcp.delivery import Delivery
from chainstay.clients.network import READ_IDLE_SECONDS, WRITE_IDLE_SECONDS, Proxies, tls_context
from chainstay.exact_json import untag_json

DRAIN_SECONDS = 0.25
ANSWERED = "chainstay.answered"
"""The extension of a request that has been made already. It holds the response."""
_LONGEST_HEADER = 65_536


class Target(NamedTuple):
    """A URL, and how it is reached."""

    url: URL
    proxy: str | None
    ssl: SSLContext | bool
    timeout: aiohttp.ClientTimeout


@dataclass(slots=True)
class _Reuse:
    """For how long a request's connection may have been idle, and for how long it had been."""

    limit: float
    idle: float = 0.0


_reuse: ContextVar[_Reuse] = ContextVar("reuse")


class Wire(httpx2.AsyncBaseTransport):
    """Notes in each request's delivery whether it may have reached the server. aiohttp never resends a POST."""

    def __init__(self) -> None:
        self._proxies = Proxies()
        self._session: aiohttp.ClientSession | None = None

    def target(self, url: httpx2.URL, limits: Mapping[str, float | None]) -> Target:
        return Target(
            URL(f"{url.scheme}://{url.netloc.decode()}{url.raw_path.decode()}", encoded=True),
            self._proxies.for_url(url),
            tls_context() if url.scheme == "https" else True,
            aiohttp.ClientTimeout(connect=limits.get("connect"), sock_read=limits.get("read")),
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if answered := request.extensions.pop(ANSWERED, None):
            return cast(httpx2.Response, answered)
        target = self.target(request.url, request.extensions.get("timeout", {}))
        headers = [(name.decode(), value.decode()) for name, value in request.headers.raw if name != b"Content-Length"]
        delivery: Delivery = request.extensions.get("delivery") or Delivery()
        response = await self.request(request.method, target, headers, await request.aread(), delivery)
        return httpx2.Response(response.status, headers=response.raw_headers, stream=Body(response, delivery))

    async def request(
        self, method: str, target: Target, headers: LooseHeaders, content: bytes, delivery: Delivery
    ) -> aiohttp.ClientResponse:
        """Raises httpx2's errors."""
        _reuse.set(reuse := _Reuse(READ_IDLE_SECONDS if delivery.read_only else WRITE_IDLE_SECONDS))
        try:
            return await self._send(method, target, headers, content, delivery)
        except httpx2.ReadError:
            if not (delivery.read_only and reuse.idle > WRITE_IDLE_SECONDS):
                raise
        # The server was probably closing the connection as idle, and a read can simply go again.
        _reuse.set(_Reuse(WRITE_IDLE_SECONDS))
        return await self._send(method, target, headers, content, delivery)

    async def _send(
        self, method: str, target: Target, headers: LooseHeaders, content: bytes, delivery: Delivery
    ) -> aiohttp.ClientResponse:
        body = _Unsent(untag_json(content), delivery) if content else None
        earlier, delivery.may_have_run = delivery.may_have_run, True
        try:
            response = await (self._session or self._open()).request(
                method,
                target.url,
                headers=headers,
                data=body,
                allow_redirects=False,
                proxy=target.proxy,
                ssl=target.ssl,
                timeout=target.timeout,
            )
        except aiohttp.ClientError as error:
            translated = httpx2.ConnectError(body.withheld) if body and body.withheld else _translated(error)
            if not isinstance(translated, httpx2.ReadError):
                delivery.may_have_run = earlier
            raise translated from None
        if response.status in (307, 308, 401, 403):  # The SDK may send these again.
            delivery.may_have_run = earlier
        return response

    def _open(self) -> aiohttp.ClientSession:
        self._session = aiohttp.ClientSession(
            connector=_Connector(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_field_size=_LONGEST_HEADER,
        )
        return self._session

    async def aclose(self) -> None:
        if self._session:
            with anyio.CancelScope(shield=True):
                await self._session.close()


class _Connector(aiohttp.TCPConnector):
    """Passes over the kept connections that the server has closed, or may be closing."""

    def __init__(self) -> None:
        super().__init__(limit=0, keepalive_timeout=READ_IDLE_SECONDS, socket_factory=_socket)
        self._idle_since: WeakKeyDictionary[Any, float] = WeakKeyDictionary()

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        reuse = _reuse.get()
        while True:
            connection = await super().connect(*args, **kwargs)
            since = self._idle_since.get(connection.protocol)
            reuse.idle = 0.0 if since is None else time.monotonic() - since
            if since is None or (reuse.idle < reuse.limit and _is_quiet(connection)):
                break
            connection.close()
        protocol = connection.protocol
        connection.add_callback(lambda: self._idle_since.update({protocol: time.monotonic()}))
        return connection


def _is_quiet(connection: Connection) -> bool:
    """A busy event loop may not have noticed yet that the server hung up."""
    opened = connection.transport and connection.transport.get_extra_info("socket")
    if not opened or opened.fileno() < 0:
        return False
    watcher = select.poll()
    watcher.register(opened.fileno(), select.POLLIN)
    return not watcher.poll(0)


class _Unsent(aiohttp.BytesPayload):
    """A request's body. The SDK takes milliseconds to get this far, so the check for a stall is made again here."""

    def __init__(self, content: bytes, delivery: Delivery) -> None:
        super().__init__(content)
        self._delivery = delivery
        self.withheld = ""

    async def write_with_length(self, writer: AbstractStreamWriter, content_length: int | None) -> None:
        if self._delivery.is_stale:
            self.withheld = "this worker stalled"
        elif (transport := getattr(writer, "transport", None)) is None or transport.is_closing():
            self.withheld = "it closed the connection"
        if self.withheld:
            raise ConnectionAbortedError
        await super().write_with_length(writer, content_length)


class Body(httpx2.AsyncByteStream):
    """A response body that stops with its call."""

    def __init__(self, response: aiohttp.ClientResponse, delivery: Delivery) -> None:
        self._response = response
        self._size = 0
        self._delivery = delivery

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if self._response.content.at_eof():
            raise StopAsyncIteration
        if self._response.content.is_eof() and not self._size and not self._response.content.exception():
            return self._response.content.read_nowait()  # All of it came with the headers.
        with self._delivery.until_abandoned():
            if self._delivery.read_only and self._delivery.holder:  # A write's answer is never left with the server.
                await self._delivery.holder.receive(self._size)
            try:
                self._size += len(chunk := await self._response.content.readany())
                return chunk
            except aiohttp.ClientError as error:
                raise _translated(error) from None
        raise httpx2.ReadError("The call was cancelled")

    async def aclose(self) -> None:
        # The SDK closes an event stream once it has passed the result on. Only one read to its end can be used again.
        try:
            if not self._response.content.is_eof():
                with anyio.move_on_after(DRAIN_SECONDS), suppress(httpx2.RequestError):
                    async for _ in self:
                        pass
        finally:
            self._response.close()


def _translated(error: aiohttp.ClientError) -> httpx2.TransportError:
    """The httpx2 error for one of aiohttp's, without aiohttp's own text, which may quote the URL."""
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return httpx2.ConnectTimeout("timed out")
    if isinstance(error, aiohttp.ClientConnectorError):
        return httpx2.ConnectError(error.os_error.strerror or type(error.os_error).__name__)
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return httpx2.ProxyError(f"the proxy answered {error.status}")
    return httpx2.ReadError(type(error).__name__)


def _socket(address: Any) -> socket.socket:
    """Probed while idle, so that a long call notices a server that has vanished."""
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return opened
