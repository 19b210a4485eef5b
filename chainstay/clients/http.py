"""Plain HTTP requests, with each failure classed by whether the request may have run."""

from functools import partial
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpx2

from chainstay import limits
from chainstay.clients import memory
from chainstay.clients.headers import TOKEN, checked_header
from chainstay.clients.http_bodies import decode_body, encode_body
from chainstay.clients.network import READ_IDLE_SECONDS, WRITE_IDLE_SECONDS, Proxies, tls_context
from chainstay.clients.rate_limits import delay, is_rate_limit
from chainstay.clients.retry_after import is_throttled, retry_after
from chainstay.clients.stall import has_stalled
from chainstay.errors import ChainstayError, NoAnswerError, NotRunError, UnprovenError

_REDIRECTS = 10
_BODY_IN_MESSAGE = 300
_BODY_IN_DETAILS = 64 * 1024
_READS = ("GET", "HEAD")
# The statuses by which HTTP says that a request was turned down. Gateways use the rest of the range, such as 408, 424
# and 499, for a request that they passed on and then lost.
_REFUSALS = {*range(400, 408), *range(409, 419), 421, 422, 423, 425, 426, 428, 431, 451}


class Http:
    def __init__(self) -> None:
        self._client: httpx2.AsyncClient | None = None

    async def request(
        self,
        method: str,
        url: str,
        headers: dict[str, str],
        body: Any,
        *,
        accept_errors: bool = False,
        binary: bool = False,
    ) -> dict[str, Any]:
        """The response's `status`, `headers` and `body`. The caller sets the time limit."""
        request = self._build(method.upper(), url, headers, body)
        reads = request.method in _READS
        response, content = await self._send(request)
        first = response
        try:
            for _ in range(_REDIRECTS):
                following = self._following(response, reads)
                if following is None:
                    return await memory.parsed(content, partial(_result, response, content, accept_errors, binary))
                response, content = await self._send(following)
            raise ChainstayError("tool_error", f"{_origin(request.url)} redirects without end. Check the URL.")
        except ChainstayError as error:
            # A server may act on a write and then redirect, so what happens further on proves nothing about it.
            took_it = response.request.method != request.method or first.status_code in (302, 303)
            if not reads and first.next_request and (took_it or isinstance(error, NotRunError)):
                message = f"The {request.method} was redirected, so it may have run. Then: {error.message}"
                raise NoAnswerError(
                    "connection", message, retry_after=getattr(error, "retry_after", None), details=error.details
                ) from error
            raise

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()

    def _pool(self) -> httpx2.AsyncClient:
        if self._client is None:
            self._client = httpx2.AsyncClient(
                timeout=None,
                cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
                transport=_Sockets(),
            )
        return self._client

    def _build(self, method: str, url: str, headers: dict[str, str], body: Any) -> httpx2.Request:
        if not TOKEN.fullmatch(method):
            raise ChainstayError("invalid_arguments", f"{method[:40]!r} is not an HTTP method. Use GET, POST or such.")
        try:
            fields = _headers(headers)
            content = None
            if body is not None:
                content, kind = encode_body(body, fields.get("content-type", b"").decode())
                fields["content-type"] = kind.encode()
        except (TypeError, ValueError, LookupError) as error:
            raise ChainstayError("invalid_arguments", f"The request cannot be encoded: {error}.") from None
        encoded = [(name.encode(), value) for name, value in fields.items()]
        return self._pool().build_request(method, _url(url), headers=encoded, content=content)

    def _following(self, response: httpx2.Response, reads: bool) -> httpx2.Request | None:
        """The request that a redirect leads to, or None if the response is the answer."""
        sent, proposed = response.request, response.next_request
        if proposed is None:
            return None
        same_origin = _origin(proposed.url) == _origin(sent.url)
        if reads and not same_origin:
            return self._pool().build_request(sent.method, _url(str(proposed.url)))
        if not same_origin and response.status_code in (302, 303):
            return None
        # After a 301, browsers turn a POST into a GET, which would report success for a write that never happened.
        if not same_origin or (response.status_code == 301 and proposed.method != sent.method):
            raise ChainstayError(
                "tool_error",
                f"{_origin(sent.url)} answered {response.status_code}: the address has moved, to one on "
                f"{_origin(proposed.url)}. A {sent.method} does not follow that redirect; use the new URL.",
                details={"status": response.status_code, "body": None},
            )
        if proposed.method == sent.method:
            return httpx2.Request(sent.method, proposed.url, headers=sent.headers, content=sent.content)
        kept = [(name, value) for name, value in sent.headers.raw if not name.lower().startswith(b"content-")]
        return httpx2.Request(proposed.method, proposed.url, headers=kept)

    async def _send(self, request: httpx2.Request) -> tuple[httpx2.Response, bytearray]:
        origin = _origin(request.url)
        content, holder = bytearray(), memory.holder.get() if request.method in _READS else None
        try:
            response = await self._pool().send(request, stream=True)
            try:
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if holder:
                        await holder.receive(len(content))
                    if len(content) > limits.RESULT_BYTES:
                        raise ChainstayError(
                            "too_large",
                            f"{origin} answered {response.status_code} with more than "
                            f"{limits.RESULT_BYTES // limits.MB} MB. Ask for less, or page through it.",
                        )
            finally:
                await response.aclose()
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            message = f"Could not connect to {origin}: {_cause(error)}. Check the URL and that the server is up."
            raise NotRunError("connection", message) from error
        except (httpx2.RequestError, httpx2.InvalidURL) as error:
            message = f"The request was sent to {origin}, but no whole answer came back: {_cause(error)}."
            raise NoAnswerError("connection", message) from error
        return response, content


class _Sockets(httpx2.AsyncBaseTransport):
    """Keeps connections apart by proxy, and by how long they may have been idle."""

    def __init__(self) -> None:
        self._proxies = Proxies()
        self._pools: dict[tuple[str | None, float], httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        proxy = self._proxies.for_url(request.url)
        idle = READ_IDLE_SECONDS if request.method in _READS else WRITE_IDLE_SECONDS
        if (proxy, idle) not in self._pools:
            kept = httpx2.Limits(
                max_connections=None, max_keepalive_connections=limits.CONCURRENCY, keepalive_expiry=idle
            )
            self._pools[proxy, idle] = httpx2.AsyncHTTPTransport(verify=tls_context(), proxy=proxy, limits=kept)
        if has_stalled.get():
            request.extensions["trace"] = _stop_if_stalled
        return await self._pools[proxy, idle].handle_async_request(request)

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()


async def _stop_if_stalled(event: str, _: object) -> None:
    """Connecting takes time, in which another worker may have taken the request over."""
    if event.endswith("send_request_headers.started") and (check := has_stalled.get()) and check():
        raise NotRunError("connection", "This worker stalled, so it did not send the request.")


def _url(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text.strip())
        if url.scheme in ("http", "https") and url.host and 0 < (80 if url.port is None else url.port) < 65536:
            return url
    except (httpx2.InvalidURL, ValueError):
        pass
    # The URL is not repeated, since it may hold a secret.
    raise ChainstayError(
        "invalid_arguments", "The URL is not valid. Write it as http(s)://host[:port]/path, with no line breaks."
    )


def _headers(headers: dict[str, str]) -> dict[str, bytes]:
    framing = ("content-length", "transfer-encoding")  # worked out from the body
    checked = {name.lower(): checked_header(name, value).encode() for name, value in headers.items()}
    return {name: value for name, value in checked.items() if name not in framing}


def _origin(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _cause(error: Exception) -> str:
    return str(error).rstrip(".") or "the connection was lost"


def _result(response: httpx2.Response, content: bytearray, accept_errors: bool, binary: bool) -> dict[str, Any]:
    status = response.status_code
    if status < 400 or accept_errors:
        body = decode_body(response, bytes(content), binary=binary and status < 300)
        return {"status": status, "headers": dict(response.headers), "body": body}
    text = content.decode(response.encoding or "utf-8", errors="replace").removeprefix("\ufeff")
    start = " ".join(text[:_BODY_IN_MESSAGE].split())
    message = f"{_origin(response.url)} answered {status} {response.reason_phrase}".rstrip()
    message += f": {start}" if start else "."
    short = len(content) <= _BODY_IN_DETAILS
    body = decode_body(response, bytes(content), binary=False) if short else text[:_BODY_IN_DETAILS]
    details = {"status": status, "body": body}
    if (throttled := is_throttled(status, response.headers)) or is_rate_limit(start):
        limit = NotRunError if throttled or status in _REFUSALS else NoAnswerError
        raise limit("rate_limited", message, retry_after=delay(start, headers=response.headers), details=details)
    if status >= 500 or status == 408:
        raise NoAnswerError("connection", message, retry_after=retry_after(response.headers), details=details)
    kind = ChainstayError if status in _REFUSALS else UnprovenError
    raise kind("auth" if status in (401, 403) else "tool_error", message, details=details)
