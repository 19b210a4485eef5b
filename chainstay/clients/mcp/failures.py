"""The one place where a failure of the SDK, the network or a server becomes one of ours."""

import re
import shlex
import ssl
import textwrap
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http.client import responses

import httpx2
from mcp.shared._per_request_error import PerRequestError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types import (
    HEADER_MISMATCH,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    PARSE_ERROR,
    UNSUPPORTED_PROTOCOL_VERSION,
    ErrorData,
)
from pydantic_core import from_json

from chainstay import limits
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.errors import ChainstayError, Code, NoAnswerError, NotRunError, TransientError

_NO_SESSION = re.compile(r"session.?id|session (not found|\w* ?expired)|(invalid|unknown) session|not initiali", re.I)
_NO_TOOL = re.compile(r"unknown tool|no such tool|tool \S* ?(was |is )?not found", re.I)
_OVER_LIMIT = "event exceeded the"  # The SDK keeps only the text of httpx2's error.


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
        self.error: ErrorData | None = None
        with suppress(ValueError, LookupError, TypeError):
            self.error = ErrorData.model_validate(from_json(body)["error"])
        text = "" if "html" in self.headers.get("content-type", "") else body.decode(errors="replace")
        # Error pages like to quote the address, and a key may be part of it.
        url = response.request.url
        self.text = self.error.message if self.error else text
        for private in (url.raw_path.decode(), url.query.decode(), url.path):
            if len(private) > 1:
                self.text = self.text.replace(private, "...")


class OversizeError(Exception):
    """A reply passed the limit on results."""


class UnreadableError(Exception):
    """A reply was not JSON-RPC."""


def translate(endpoint: Endpoint, error: BaseException, *, may_have_run: bool) -> ChainstayError:
    while isinstance(error, BaseExceptionGroup | WireError):
        error = error.reason if isinstance(error, WireError) else error.exceptions[0]
    unanswered = NoAnswerError if may_have_run else NotRunError
    match error:
        case ChainstayError():
            return error
        case StatusError():
            return _from_status(endpoint, error, unanswered)
        case SessionNotFoundError():
            return ExpiredError("connection", f"{endpoint} answered HTTP 404 Not Found: it has lost the session.")
        case _ if isinstance(error, OversizeError) or _OVER_LIMIT in str(error):
            return ChainstayError(
                "too_large",
                f"The reply from {endpoint} is over the limit of {limits.RESULT_BYTES // limits.MB} MB. "
                "Ask for less at a time.",
            )
        case MCPError() if not _made_by_sdk(error):
            return _from_rpc(endpoint, error.error)
        case UnreadableError() | MCPError() if not isinstance(error, ConnectionClosedError):
            return unanswered("connection", f"{endpoint} sent a reply that cannot be read as MCP. Check the server.")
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
    when = "after the call was sent" if may_have_run else "before any call was sent"
    cause = "" if isinstance(error, ConnectionClosedError) else f" ({type(error).__name__})"
    return unanswered("connection", f"The connection to {endpoint} ended {when}{cause}.")


def not_run(error: ChainstayError) -> ChainstayError:
    """For a failure in connecting or listing, where no tool is involved."""
    if isinstance(error, NoAnswerError):
        return NotRunError(error.code, error.message, retry_after=error.retry_after, details=error.details)
    if error.code in ("tool_error", "unknown_tool", "invalid_arguments"):
        return ChainstayError("connection", error.message, details=error.details)
    return error


def retry_after(value: str | None) -> float | None:
    """The seconds that a Retry-After header asks for, in either of its forms."""
    if not value:
        return None
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", value.strip()):
        return float(value)
    try:
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None


def _made_by_sdk(error: MCPError) -> bool:
    """The SDK reports a broken reply as if the server had answered with an error."""
    return (
        isinstance(error, ConnectionClosedError)
        or error.code == PARSE_ERROR
        or error.message.startswith("SSE stream failed")
    )


def _from_rpc(endpoint: Endpoint, error: ErrorData, status: str = "") -> ChainstayError:
    message = f"{endpoint} answered with {status}error {error.code}: {_excerpt(error.message)}"
    details = {"rpc_code": error.code, "data": error.data}
    code: Code = "tool_error"
    if _NO_TOOL.search(error.message):
        code = "unknown_tool"
    elif error.code == INVALID_PARAMS:
        code = "invalid_arguments"
    return ChainstayError(code, message, details=details)


def _from_status(endpoint: Endpoint, error: StatusError, unanswered: type[TransientError]) -> ChainstayError:
    status = error.status
    label = f"HTTP {status} {responses.get(status, '')}".rstrip()
    said = _excerpt(error.text).rstrip(".")
    message = f"{endpoint} answered {label}{': ' if said else ''}{said}."
    details = {"status": status}
    wait = retry_after(error.headers.get("retry-after"))
    # These two codes mean that the server has changed since we connected, and it checks them before it runs anything.
    outdated = error.error is not None and error.error.code in (UNSUPPORTED_PROTOCOL_VERSION, HEADER_MISMATCH)
    if status in (401, 403):
        remedy = "Check the connection's `token` or `headers`."
        challenge = error.headers.get("www-authenticate", "").lower()
        if status == 401 and "bearer" in challenge and not endpoint.has_authorization:
            remedy = f"Run `chainstay login {shlex.quote(endpoint.name)}`, or give the connection a `token`."
        return ChainstayError("auth", f"{message} {remedy}", details=details)
    if status == 429:
        return NotRunError("rate_limited", message, retry_after=wait, details=details)
    if status >= 500 or status == 408:
        return unanswered("connection", message, retry_after=wait, details=details)
    if error.error and error.error.code == METHOD_NOT_FOUND:  # Stateless servers send it with a 404.
        return _from_rpc(endpoint, error.error, f"{label}, ")
    if (status == 404 and error.in_session) or (status == 400 and (outdated or _NO_SESSION.search(error.text))):
        return ExpiredError("connection", message, details=details)
    if status == 413:
        return ChainstayError("too_large", f"{message} Send less at a time.", details=details)
    if error.error and status not in (404, 405):
        return _from_rpc(endpoint, error.error, f"{label}, ")
    remedy = "Set `url` to the address that it redirects to." if status < 400 else "Check its `url` and `transport`."
    return ChainstayError("connection", f"{message} {remedy}", details=details)


def _excerpt(text: str) -> str:
    """Cut between words: half a secret would escape redaction."""
    return textwrap.shorten(text[:4000], 2000)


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
