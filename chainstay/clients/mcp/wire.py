"""The sockets under the SDK's HTTP client. They are aiohttp's, which costs half as much a call as httpx2's own."""

import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import cache
from ssl import SSLContext
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
import anyio
import httpx2
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from chainstay.clients.mcp.delivery import Delivery

# Under the 5 s of uvicorn and Node: a write sent just as the server hangs up would have an unknown outcome.
KEEP_ALIVE_SECONDS = 4.0
DRAIN_SECONDS = 0.25
_LONGEST_HEADER = 65_536


class Wire(httpx2.AsyncBaseTransport):
    """Notes in each request's delivery whether it may have reached the server. aiohttp never resends a POST."""

    def __init__(self, url: httpx2.URL) -> None:
        proxies = getproxies()
        proxy = proxies.get(url.scheme) or proxies.get("all")
        if proxy and "://" not in proxy:
            proxy = f"http://{proxy}"
        self._proxy = proxy if proxy and not proxy_bypass(url.host) else None
        self._session: aiohttp.ClientSession | None = None

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        delivery: Delivery = request.extensions["delivery"]
        limits, url = request.extensions.get("timeout", {}), request.url
        content = await request.aread()
        body = _Unsent(content, delivery) if content else None
        earlier, delivery.may_have_run = delivery.may_have_run, True
        try:
            response = await (self._session or self._open()).request(
                request.method,
                URL(f"{url.scheme}://{url.netloc.decode()}{url.raw_path.decode()}", encoded=True),
                headers=[(name.decode(), value.decode()) for name, value in request.headers.raw],
                data=body,
                allow_redirects=False,
                proxy=self._proxy,
                ssl=_tls() if url.scheme == "https" else True,
                timeout=aiohttp.ClientTimeout(connect=limits.get("connect"), sock_read=limits.get("read")),
            )
        except aiohttp.ClientError as error:
            translated = httpx2.ConnectError("this worker stalled") if body and body.withheld else _translated(error)
            if not isinstance(translated, httpx2.ReadError):
                delivery.may_have_run = earlier
            raise translated from None
        if response.status in (307, 308, 401, 403):  # The SDK may send these again.
            delivery.may_have_run = earlier
        return httpx2.Response(response.status, headers=response.raw_headers, stream=_Body(response, delivery))

    def _open(self) -> aiohttp.ClientSession:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS, socket_factory=_socket),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_field_size=_LONGEST_HEADER,
        )
        return self._session

    async def aclose(self) -> None:
        if self._session:
            with anyio.CancelScope(shield=True):
                await self._session.close()


class _Unsent(aiohttp.BytesPayload):
    """A request's body. The SDK takes milliseconds to get this far, so the check for a stall is made again here."""

    def __init__(self, content: bytes, delivery: Delivery) -> None:
        super().__init__(content)
        self._delivery = delivery
        self.withheld = False

    async def write_with_length(self, writer: AbstractStreamWriter, content_length: int | None) -> None:
        if self._delivery.is_stale:
            self.withheld = True
            raise ConnectionAbortedError
        await super().write_with_length(writer, content_length)


class _Body(httpx2.AsyncByteStream):
    """A response body that stops with its call."""

    def __init__(self, response: aiohttp.ClientResponse, delivery: Delivery) -> None:
        self._response = response
        self._delivery = delivery

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if self._response.content.at_eof():
            raise StopAsyncIteration
        with self._delivery.until_abandoned():
            try:
                return await self._response.content.readany()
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
    """Never with aiohttp's own text, which may quote the URL."""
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


@cache
def _tls() -> SSLContext:
    return httpx2.create_ssl_context()
