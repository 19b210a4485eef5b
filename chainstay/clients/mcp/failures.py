"""The one place where a failure of the SDK, the network or a server becomes one of ours.

A call counts as not run only if it never left, or if a status or code that the protocol defines says so. Wording may
choose the error's code, or put a call in doubt. It never takes one out of doubt.
"""

import re
import shlex
import ssl
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from http.client import responses

import httpx2
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp_types import (
    HEADER_MISMATCH,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    MISSING_REQUIRED_CLIENT_CAPABILITY,
    UNSUPPORTED_PROTOCOL_VERSION,
    URL_ELICITATION_REQUIRED,
)

from chainstay import limits
from chainstay.clients.mcp.delivery import Delivery
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.messages import OversizeError, RpcError, UnreadableError, parse, whole_number
from chainstay.clients.mcp.sdk_internals import PerRequestError
from chainstay.clients.rate_limits import delay, is_rate_limit
from chainstay.clients.retry_after import is_throttled, retry_after
from chainstay.errors import ChainstayError, Code, NoAnswerError, NotRunError, UnprovenError

# The server has changed since we connected. It checks for both before it runs anything.
_OUTDATED = (UNSUPPORTED_PROTOCOL_VERSION, HEADER_MISMATCH)
_REFUSING_CODES = (
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    INVALID_PARAMS,
    MISSING_REQUIRED_CLIENT_CAPABILITY,
    URL_ELICITATION_REQUIRED,
    *_OUTDATED,
)
# These are about the request's address, headers or size. Gateways answer 400, 409 or 422 for a failure at any stage.
_REFUSING_STATUSES = (301, 307, 308, 402, 404, 405, 406, 407, 410, 411, 414, 415, 421, 426, 431)
# The official SDKs use the refusing codes, and `isError`, for what they find wrong after the tool has run.
AFTER_RUNNING = re.compile(
    r"output validation error|invalid (tools/call|task creation) result|invalid structured content"
    r"|structured content does not match|has an output schema but|unexpected content type",
    re.I,
)
_HANDLER_RAISED = "Invalid request parameters"  # Python's SDK says it for a ValidationError anywhere in the tool.
_NO_TOOL = re.compile(r"unknown tool|no such tool|tool \S* ?(was |is )?not found", re.I)


class ExpiredError(NotRunError):
    """The server no longer knows the session, and turned the request away."""


class WireError(PerRequestError):
    """Carries `reason` through the SDK, whose transports close on any other class, failing every call in flight."""

    def __init__(self, reason: Exception) -> None:
        super().__init__(type(reason).__name__)
        self.reason = reason


class StatusError(Exception):
    """An HTTP answer that is no MCP reply. The SDK would hide its status and headers."""

    def __init__(self, response: httpx2.Response, body: bytes, *, in_session: bool) -> None:
        self.status = response.status_code
        self.headers = response.headers
        self.in_session = in_session
        self.session_gone = False
        """Later, harmless requests were turned away too."""
        self.error: RpcError | None = None
        self._has_id = False
        with suppress(UnreadableError, LookupError):
            reply = parse(body)[0]
            if isinstance(reply["error"], dict) and "code" in reply["error"]:
                self.error = RpcError(reply["error"])
                self._has_id = whole_number(reply.get("id")) is not None
        text = "" if "html" in self.headers.get("content-type", "") else body.decode(errors="replace")
        # Error pages like to quote the address, and a key may be part of it.
        url = response.request.url
        self.text = self.error.message if self.error else text
        for private in (url.raw_path.decode(), url.query.decode(), url.path):
            if len(private) > 1:
                self.text = self.text.replace(private, "...")

    @property
    def speaks_of_rate_limit(self) -> bool:
        rpc = self.error
        return self.status != 401 and is_rate_limit(self.text, rpc.code if rpc else None, rpc and rpc.data)

    @property
    def may_be_lost_session(self) -> bool:
        """The protocol's status for a lost session is 404, but many servers answer 400, some with no id for it."""
        return self.status == 400 or (self.status == 404 and self.in_session)

    @property
    def is_lost_session(self) -> bool:
        """A 404 that answers the request by its id may instead be passed on from something that the tool called."""
        return self.in_session and self.status == 404 and (self.session_gone or not self._has_id)


def unwrapped(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup | WireError):
        error = error.reason if isinstance(error, WireError) else error.exceptions[0]
    return error


def translate(endpoint: Endpoint, error: BaseException, delivery: Delivery | None = None) -> ChainstayError:
    """Without a delivery, no call was involved."""
    error = unwrapped(error)
    delivery = delivery or Delivery()
    unanswered = NoAnswerError if delivery.may_have_run else NotRunError
    match error:
        case ChainstayError():
            return error
        case StatusError():
            return _from_status(endpoint, error, delivery)
        case RpcError():
            return _from_rpc(endpoint, error, delivery)
        case OversizeError():
            return UnprovenError(
                "too_large",
                f"The reply from {endpoint} is over the limit of {limits.RESULT_BYTES // limits.MB} MB. "
                "Ask for less at a time.",
            )
        case UnreadableError() | MCPError() if not isinstance(error, ConnectionClosedError):
            how = f": {error}" if isinstance(error, UnreadableError) else ""
            message = f"{endpoint} sent a reply that cannot be read as MCP{how}. Check the server."
            return unanswered("connection", message)
        case httpx2.DecodingError():
            message = f"{endpoint} sent a reply that is not packed as its Content-Encoding says. Check the server."
            return unanswered("connection", message)
        case TimeoutError():
            return unanswered(
                "connection",
                f"{endpoint} did not answer within {endpoint.timeout:g} s. "
                "Check the server, or raise the connection's `timeout`.",
            )
        case httpx2.ConnectError() | httpx2.ConnectTimeout() | httpx2.ProxyError():
            return unanswered(
                "connection",
                f"Cannot reach {endpoint}: {_network_cause(error)}. Check its `url` and that the server is running.",
            )
    when = "after the call was sent" if delivery.may_have_run else "before any call was sent"
    cause = "" if isinstance(error, ConnectionClosedError) else f" ({type(error).__name__})"
    return unanswered("connection", f"The connection to {endpoint} ended {when}{cause}.")


def not_run(error: ChainstayError) -> ChainstayError:
    """For a failure in connecting or listing, where no tool is involved."""
    if isinstance(error, NoAnswerError):
        return NotRunError(error.code, error.message, retry_after=error.retry_after, details=error.details)
    if isinstance(error, UnprovenError) or error.code in ("tool_error", "unknown_tool", "invalid_arguments"):
        return ChainstayError("connection", error.message, details=error.details)
    return error


def excerpt(text: str) -> str:
    """Cut between words: half a secret would escape redaction."""
    return textwrap.shorten(text[:4000], 2000)


def _from_rpc(endpoint: Endpoint, error: RpcError, delivery: Delivery, status: str = "") -> ChainstayError:
    named = "an error" if error.code is None else f"error {error.code}"
    message = f"{endpoint} answered with {status}{named}: {excerpt(error.message)}"
    details = {"rpc_code": error.code, "data": error.data}
    if is_rate_limit(error.message, error.code, error.data) or "retry-after" in (delivery.reply_headers or ()):
        wait = delay(error.message, error.data, delivery.reply_headers)
        return NoAnswerError("rate_limited", message, retry_after=wait, details=details)
    code: Code = "tool_error"
    if _NO_TOOL.search(error.message[:2000]):
        code = "unknown_tool"
    elif error.code == INVALID_PARAMS:
        code = "invalid_arguments"
    ran = delivery.began or error.message == _HANDLER_RAISED or AFTER_RUNNING.search(error.message[:300])
    kind = ChainstayError if error.code in _REFUSING_CODES and not ran else UnprovenError
    return kind(code, message, details=details)


def _from_status(endpoint: Endpoint, error: StatusError, delivery: Delivery) -> ChainstayError:
    status, rpc = error.status, error.error
    label = f"HTTP {status} {responses.get(status, '')}".rstrip()
    said = excerpt(error.text).rstrip(".")
    message = f"{endpoint} answered {label}{': ' if said else ''}{said}."
    details = {"status": status}
    wait = retry_after(error.headers)
    unanswered = NoAnswerError if delivery.may_have_run else NotRunError
    throttled = is_throttled(status, error.headers)
    if throttled or error.speaks_of_rate_limit:
        wait = delay(error.text, rpc and rpc.data, error.headers)
        limit = NotRunError if throttled or status == 403 else unanswered
        return limit("rate_limited", message, retry_after=wait, details=details)
    if status in (401, 403):
        remedy = "Check the connection's `token` or `headers`."
        challenge = error.headers.get("www-authenticate", "").lower()
        if status == 401 and "bearer" in challenge and not endpoint.has_authorization:
            remedy = f"Run `chainstay login {shlex.quote(endpoint.name)}`, or give the connection a `token`."
        return ChainstayError("auth", f"{message} {remedy}", details=details)
    if status >= 500 or status == 408:
        return unanswered("connection", message, retry_after=wait, details=details)
    if rpc and rpc.code == METHOD_NOT_FOUND and not error.session_gone:  # Stateless servers send it with a 404.
        return _from_rpc(endpoint, rpc, delivery, f"{label}, ")
    if error.is_lost_session or (status == 400 and rpc and rpc.code in _OUTDATED):
        return ExpiredError("connection", message, details=details)
    if error.session_gone:
        # The session may have ended after the call ran, or because of it.
        return unanswered("connection", f"{message} It has lost the session.", details=details)
    if status == 413:
        return ChainstayError("too_large", f"{message} Send less at a time.", details=details)
    if rpc and status != 405 and (status != 404 or delivery.may_have_run):
        failure = _from_rpc(endpoint, rpc, delivery, f"{label}, ")
        if rpc.code == INVALID_REQUEST and status == 400:  # Our requests are valid, so this only repeats the status.
            return UnprovenError(failure.code, failure.message, details=failure.details)
        return failure
    remedy = "Set `url` to the address that it redirects to." if status < 400 else "Check its `url` and `transport`."
    kind = ChainstayError if status in _REFUSING_STATUSES else UnprovenError
    return kind("connection", f"{message} {remedy}", details=details)


def _network_cause(error: BaseException) -> str:
    if isinstance(error, httpx2.ConnectTimeout):
        return "connecting timed out"
    for cause in _causes(error):
        if isinstance(cause, ConnectionRefusedError):
            return "connection refused"
        if type(cause) is ssl.SSLCertVerificationError:  # aiohttp's subclass wraps it, and has no reason of its own.
            return f"its certificate is not trusted ({cause.verify_message})"
    return str(error) or "connecting failed"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
