"""The SDK's two HTTP transports, on an HTTP client that keeps track of what was sent."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp.client._message_kind import MESSAGE_KIND_EXTENSION
from mcp.client._transport import TransportStreams
from mcp.client.oauth import OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client
from mcp.shared._httpx_utils import next_request_within_origin

from chainstay import limits
from chainstay.clients.mcp.delivery import Delivery, current
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.failures import OversizeError, StatusError, UnreadableError, WireError
from chainstay.clients.mcp.oauth import Credentials
from chainstay.clients.mcp.wire import Wire
from chainstay.errors import ChainstayError

# The SDK posts notifications in line, so one that hangs would hold up every call behind it.
NOTIFY_SECONDS = 5.0
LISTEN_SECONDS = 0.5
ERROR_BODY_BYTES = 16_384


class Remote(httpx2.AsyncClient):
    """The link to a server at a URL."""

    def __init__(self, endpoint: Endpoint, credentials: Credentials) -> None:
        self._endpoint = endpoint
        self._credentials = credentials
        self._looked_for_login = False
        self._listening = anyio.Event()
        self._legacy = endpoint.transport == "sse"
        self.has_session = self._legacy
        url = _checked_url(endpoint)
        super().__init__(
            headers=[(name.encode(), value.strip().encode()) for name, value in endpoint.headers],
            timeout=httpx2.Timeout(None, connect=endpoint.timeout),
            transport=Wire(url),
        )

    @asynccontextmanager
    async def open(self) -> AsyncIterator[TransportStreams]:
        url, limit = str(self._endpoint.url), limits.RESULT_BYTES
        if self._legacy:
            async with sse_client(url, httpx_client_factory=lambda *_, **__: self, max_sse_event_size=limit) as streams:
                yield streams
        else:
            transport = streamable_http_client(
                url, http_client=self, max_sse_event_size=limit, keep_open_on_network_error=True
            )
            async with self, transport as streams:
                yield streams

    async def listening(self) -> None:
        """Give the session's event stream time to open. Until then, a server drops the questions that it asks there."""
        if self.has_session:
            with anyio.move_on_after(LISTEN_SECONDS):
                await self._listening.wait()

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        kind = request.extensions.get(MESSAGE_KIND_EXTENSION)
        delivery = current.get() if kind == "request" or request.method == "GET" else None
        delivery = delivery or Delivery()
        if kind != "request" and request.method != "GET":
            request.extensions["timeout"] = httpx2.Timeout(NOTIFY_SECONDS).as_dict()
        request.extensions["delivery"] = delivery
        try:
            with delivery.until_abandoned():
                response = await self._send_signed(request, options)
                if request.method == "POST" or self._legacy:
                    return await self._checked(response, expects_reply=kind == "request" and not self._legacy)
                return response
            raise httpx2.ReadError("The call was cancelled")
        except Exception as error:
            raise WireError(error) from None
        finally:
            if request.method == "GET":
                self._listening.set()

    async def _send_signed(self, request: httpx2.Request, options: dict[str, Any]) -> httpx2.Response:
        try:
            if not self._looked_for_login:
                if auth := await self._credentials.find():
                    self.auth = auth
                self._looked_for_login = True
            unsigned = self.auth is None
            response = await super().send(request, **options)
            if response.status_code == 401 and unsigned and (auth := await self._credentials.find()):
                self.auth = auth  # Someone has logged in since we connected.
                await response.aclose()
                return await super().send(request, **options)
            return response
        except OAuthError as error:
            raise await self._credentials.explain(error) from None

    async def _checked(self, response: httpx2.Response, *, expects_reply: bool) -> httpx2.Response:
        if response.is_redirect and next_request_within_origin(response):
            return response
        if not response.is_success:
            body = b""
            with anyio.move_on_after(1), suppress(OversizeError, httpx2.RequestError):
                body = await _read(response, ERROR_BODY_BYTES)
            in_session = self.has_session and response.request.method == "POST"
            raise StatusError(response, body, in_session=in_session)
        self.has_session |= MCP_SESSION_ID in response.headers
        content_type = response.headers.get("content-type", "").lower()
        if not expects_reply or (response.status_code != 202 and content_type.startswith("text/event-stream")):
            return response
        if response.status_code == 202 or not content_type.startswith("application/json"):
            await response.aclose()
            raise UnreadableError
        body = await _read(response, limits.RESULT_BYTES)
        response.headers.pop("content-encoding", None)
        return httpx2.Response(200, headers=response.headers, content=body, request=response.request)


async def _read(response: httpx2.Response, limit: int) -> bytes:
    chunks, size = [], 0
    try:
        async for chunk in response.aiter_bytes():
            size += len(chunk)
            if size > limit:
                raise OversizeError
            chunks.append(chunk)
    finally:
        await response.aclose()
    return b"".join(chunks)


def _checked_url(endpoint: Endpoint) -> httpx2.URL:
    for name, value in endpoint.headers:
        if not (name.isascii() and name.isprintable() and value.strip().replace("\t", " ").isprintable()):
            raise ChainstayError(
                "connection", f"The header {name!r} of {endpoint} holds a line break or control character. Remove it."
            )
    with suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(endpoint.url or "")
        if url.scheme in ("http", "https") and urlsplit(endpoint.url).hostname and (url.port or 0) < 65536:
            return url
    raise ChainstayError("connection", f"The `url` of {endpoint} is not a valid http:// or https:// address.")
