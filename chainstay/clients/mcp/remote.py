"""The SDK's two HTTP transports, on an HTTP client that keeps track of what was sent."""

import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, cast
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp.client.oauth import OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client
from pydantic_core import to_json

from chainstay import limits
from chainstay.clients.headers import checked_header
from chainstay.clients.mcp.delivery import Delivery, current
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.failures import StatusError, WireError
from chainstay.clients.mcp.framing import Events, as_events
from chainstay.clients.mcp.messages import OversizeError, UnreadableError, parse
from chainstay.clients.mcp.oauth import Credentials
from chainstay.clients.mcp.replies import Replies
from chainstay.clients.mcp.sdk_internals import MESSAGE_KIND_EXTENSION, next_request_within_origin
from chainstay.clients.mcp.wire import ANSWERED, Wire
from chainstay.errors import ChainstayError

# The SDK posts notifications in line, so one that hangs would hold up every call behind it.
NOTIFY_SECONDS = 5.0
LISTEN_SECONDS = 0.5
ERROR_BODY_BYTES = 16_384
# How long an answer vouches for a session. A restart breaks the session's event stream, if it has one.
TRUST_SECONDS = 1.0
TRUST_SECONDS_WITH_STREAM = 30.0
EVENT_STREAM = "text/event-stream"


class Remote(httpx2.AsyncClient):
    """The transport to a server at a URL."""

    def __init__(self, endpoint: Endpoint, credentials: Credentials, replies: Replies, *, legacy: bool) -> None:
        self._endpoint = endpoint
        self.url = str(endpoint.url)
        self._credentials = credentials
        self.replies = replies
        self.wire = Wire()
        self._looked_for_login = False
        self._listening = anyio.Event()
        self._has_stream = False
        self._has_failed = False
        self._answered_at = 0.0
        self._legacy = legacy
        self.session_id = endpoint.rejoins and endpoint.rejoins[0]
        self.silent = False
        """Nothing more is sent, so that closing ends neither the session nor the questions that are open in it."""
        _check_url(endpoint)
        self._has_password, self._has_cookies = bool(httpx2.URL(self.url).userinfo), False
        super().__init__(
            headers=[(name.encode(), checked_header(name, value.strip()).encode()) for name, value in endpoint.headers],
            timeout=httpx2.Timeout(None, connect=endpoint.timeout),
            transport=self.wire,
        )
        if self.session_id:
            self.headers[MCP_SESSION_ID] = self.session_id

    @property
    def is_plain(self) -> bool:
        """httpx2 would add nothing to a request but the fixed headers: no login, no password and no cookie."""
        return self._looked_for_login and not (self.auth or self.silent or self._has_password or self._has_cookies)

    @property
    def has_session(self) -> bool:
        return self._legacy or self.session_id is not None

    @property
    def may_have_lost_session(self) -> bool:
        """On the older transport a session ends with its stream, so there is nothing to ask."""
        trust = TRUST_SECONDS_WITH_STREAM if self._has_stream else TRUST_SECONDS
        is_quiet = self.has_session and time.monotonic() - self._answered_at > trust
        return not self._legacy and (self._has_failed or is_quiet)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[tuple[Any, Any]]:
        """The SDK sets no limit on events, since `Events` has applied ours."""
        url = self.url
        if self._legacy:
            async with sse_client(url, httpx_client_factory=lambda *_, **__: self, max_sse_event_size=None) as streams:
                yield streams
        else:
            transport = streamable_http_client(
                url, http_client=self, max_sse_event_size=None, keep_open_on_network_error=True
            )
            async with self, transport as streams:
                yield streams

    async def listening(self) -> None:
        """Give the session's event stream time to open. Until then, a server drops the questions that it asks there."""
        if self.has_session and not self._endpoint.rejoins:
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
            if self.silent:
                raise httpx2.ConnectError("the connection has been closed")
            with delivery.until_abandoned():
                response = await self._send_signed(request, options)
                self._has_cookies |= "set-cookie" in response.headers
                if response.is_redirect and next_request_within_origin(response):
                    return response
                if request.method == "POST" or self._legacy:
                    await self._check_status(response)
                if kind == "request" and not self._legacy:
                    return await self._reply(response, delivery)
                if request.method == "GET" and response.is_success:
                    return self._stream(response, delivery)
                return response
            raise httpx2.ReadError("The call was cancelled")
        except Exception as error:
            if request.method == "POST" and not (isinstance(error, StatusError) and error.status == 429):
                self._has_failed = True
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
            unsigned = self.auth is None or ANSWERED in request.extensions
            # A request that has been made already must not fail on a login since, which would pass for "not sent".
            first: dict[str, Any] = options | {"auth": None} if unsigned else options
            response = await super().send(request, **first)
            if response.status_code == 401 and unsigned and (auth := await self._credentials.find()):
                self.auth = auth  # Someone has logged in since we connected.
                await response.aclose()
                return await super().send(request, **options)
            return response
        except OAuthError as error:
            raise await self._credentials.explain(error) from None

    async def _check_status(self, response: httpx2.Response) -> None:
        if not response.is_success:
            body = b""
            with anyio.move_on_after(1), suppress(OversizeError, httpx2.RequestError):
                body = await _read(response, ERROR_BODY_BYTES)
            in_session = self.has_session and response.request.method == "POST"
            raise StatusError(response, body, in_session=in_session)
        self.session_id = self.session_id or response.headers.get(MCP_SESSION_ID)
        self._has_failed, self._answered_at = False, time.monotonic()

    async def _reply(self, response: httpx2.Response, delivery: Delivery) -> httpx2.Response:
        """Goes by the body where the content type is missing or wrong."""
        delivery.reply_headers = response.headers
        events = Events(self.replies, delivery)
        if _content_type(response) == EVENT_STREAM and response.status_code != 202:
            return _read_through(response, events)
        body = await _read(response, limits.RESULT_BYTES)
        if put_off := self.replies.put_off(body, delivery, response.encoding or "utf-8"):
            return _rewritten(response, "application/json", content=to_json(put_off[0]))
        try:
            parsed = parse(body, response.encoding or "utf-8")
        except UnreadableError:
            content = events.feed(body) + events.end()
        else:
            messages = [each for message in parsed for each in self.replies.route(message, delivery)]
            if len(messages) == 1 and delivery.reply is not None:
                return _rewritten(response, "application/json", content=to_json(messages[0]))
            content = as_events(messages)
        if delivery.reply is None:
            if (refusal := StatusError(response, body[:ERROR_BODY_BYTES], in_session=False)).speaks_of_rate_limit:
                raise refusal
            held = f"{_content_type(response) or 'a body'} with no JSON-RPC reply in it" if body else "no body"
            raise UnreadableError(f"HTTP {response.status_code} came with {held}")
        return _rewritten(response, EVENT_STREAM, content=content)

    def _stream(self, response: httpx2.Response, delivery: Delivery) -> httpx2.Response:
        """A GET either resumes a request's own stream, or opens the session's."""
        if _content_type(response) != EVENT_STREAM:
            return response
        if delivery.id is not None:
            return _read_through(response, Events(self.replies, delivery))

        def on_close() -> None:
            self._has_stream, self._has_failed = False, True

        self._has_stream = True
        return _read_through(response, Events(self.replies, None), on_close)


class EventStream(httpx2.AsyncByteStream):
    """A response's events as the SDK should see them."""

    def __init__(
        self, chunks: Any, close: Callable[[], Awaitable[None]], events: Events, on_close: Callable[[], None] | None
    ) -> None:
        self._chunks = chunks
        self._close = close
        self._events: Events | None = events
        self._on_close = on_close

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if (events := self._events) is None:
            raise StopAsyncIteration
        if (chunk := await anext(self._chunks, None)) is not None:
            return events.feed(chunk)
        self._events = None
        return events.end()

    async def aclose(self) -> None:
        if self._on_close:
            self._on_close()
        await self._chunks.aclose()
        await self._close()


def _read_through(
    response: httpx2.Response, events: Events, on_close: Callable[[], None] | None = None
) -> httpx2.Response:
    if "content-encoding" in response.headers:
        stream = EventStream(response.aiter_bytes(), response.aclose, events, on_close)
        return _rewritten(response, EVENT_STREAM, stream=stream)
    # A second response would add a tenth to the cost of a call.
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = EventStream(aiter(response.stream), response.stream.aclose, events, on_close)
    response.encoding = "utf-8"
    return response


def _content_type(response: httpx2.Response) -> str:
    return str(response.headers.get("content-type", "")).partition(";")[0].strip().lower()


def _rewritten(response: httpx2.Response, content_type: str, **body: Any) -> httpx2.Response:
    headers = {"content-type": content_type}
    if session := response.headers.get(MCP_SESSION_ID):
        headers[MCP_SESSION_ID] = session
    return httpx2.Response(200, headers=headers, request=response.request, **body)


async def _read(response: httpx2.Response, limit: int) -> bytes:
    # httpx2's own iterators cost a twentieth of a call.
    is_plain = not (response.is_stream_consumed or "content-encoding" in response.headers)
    stream = cast(httpx2.AsyncByteStream, response.stream) if is_plain else response.aiter_bytes()
    return await read_whole(stream, response.aclose, limit)


async def read_whole(stream: AsyncIterable[bytes], close: Callable[[], Awaitable[None]], limit: int) -> bytes:
    chunks, size = [], 0
    try:
        async for chunk in stream:
            size += len(chunk)
            if size > limit:
                raise OversizeError
            chunks.append(chunk)
    finally:
        await close()
    return b"".join(chunks)


def _check_url(endpoint: Endpoint) -> None:
    with suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(endpoint.url or "")
        if url.scheme in ("http", "https") and urlsplit(endpoint.url).hostname and (url.port or 0) < 65536:
            return
    raise ChainstayError("connection", f"The `url` of {endpoint} is not a valid http:// or https:// address.")
