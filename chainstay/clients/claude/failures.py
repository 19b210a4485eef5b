"""Says what each failure of a request to Claude means, and whether a tool may have run because of it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import anthropic
import httpx2

from chainstay.clients.claude.reply import Fault, Json, RefusedError, Reply
from chainstay.clients.retry_after import retry_after
from chainstay.errors import ChainstayError, Code, NoAnswerError, NotRunError

KEY_ADVICE = "Set ANTHROPIC_API_KEY for the worker, or the `api_key` of the step's `account`."

# An error event arrives inside a response whose status is 200.
_STATUS_OF_EVENT = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "timeout_error": 504,
    "overloaded_error": 529,
}
_LATER = "Try again later."
_MEANINGS: dict[int, tuple[Code, str, str]] = {
    401: ("auth", "Anthropic did not accept the API key", KEY_ADVICE),
    402: ("model_error", "The Anthropic account's budget is spent", "Add credit, or raise its spend limit."),
    403: ("auth", "The API key is not allowed to make this request", "Check its permissions with Anthropic."),
    404: ("model_error", "Anthropic found no such model", "Check `model`, and the account's `base_url` if it has one."),
    408: ("timeout", "The request took too long to reach Anthropic", "Check the network."),
    413: ("too_large", "The request is too large for Anthropic", "Shorten the prompt, or use tools that return less."),
    429: ("rate_limited", "Anthropic's rate limit was reached", "Lower `concurrency`, or allow more `retry` attempts."),
    500: ("model_error", "Anthropic's API had an internal error", _LATER),
    503: ("model_error", "Anthropic's API is unavailable", _LATER),
    529: ("rate_limited", "Anthropic's API is overloaded", _LATER),
}
# The API has no error code for these, so its wording is all there is to go by.
_NO_CREDIT = re.compile(r"credit balance|usage limits", re.IGNORECASE)
_MCP_REFUSED = re.compile(r"(authenticat|authoriz).*MCP server|MCP server.*(401|403|unauthorized)", re.IGNORECASE)
_MCP_UNREACHED = re.compile(
    r"(connect(ion|ing)?\b|communicat|reach).*MCP server|MCP server.*(unreachable|unavailable|timed out)", re.IGNORECASE
)
_FAULTS: dict[Fault, re.Pattern[str]] = {
    "schema": re.compile(r"output_(config\.)?format|(?<!input_)schema|grammar", re.IGNORECASE),
    "length": re.compile(r"prompt is too long|exceeds? (the )?context|too many total text bytes", re.IGNORECASE),
    "image": re.compile(r"\bimage", re.IGNORECASE),
}
_UNSENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)


@dataclass(frozen=True)
class Attempt:
    """One request, and as much of its reply as arrived."""

    request: Json
    reply: Reply
    host: str
    api_key: str | None

    def failure(self, error: Exception) -> ChainstayError:
        if isinstance(error, anthropic.APIStatusError):
            return self._answered(error)
        if not isinstance(error, anthropic.APIConnectionError):
            return self.not_claude()
        cause = self._quote(str(error.__cause__ or "")) or "the connection was lost"
        if isinstance(error.__cause__, _UNSENT):
            message = f"Could not connect to Claude at {self.host}: {cause}. Check the network and the `base_url`."
            return NotRunError("connection", message)
        return self.unfinished(f"The connection broke before Claude's reply was complete: {cause}. {_LATER}")

    def errored(self, error: Json) -> ChainstayError:
        """For the error that a message batch gives as this request's result."""
        status, said = _STATUS_OF_EVENT.get(str(error.get("type")), 500), self._quote(str(error.get("message") or ""))
        code, cause, advice = self._meaning(status, said)
        message = f"{cause} (in its message batch){f': {said}' if said else ''}. {advice}"
        if status == 429 or status >= 500:
            return NotRunError(code, message)
        return _refusal(ChainstayError(code, message), status, said)

    def not_claude(self) -> ChainstayError:
        return self.unfinished(f"What {self.host} sent is not a reply from Claude. Check the account's `base_url`.")

    def unfinished(self, message: str) -> ChainstayError:
        """The reply broke off. Anthropic may have carried on without us, so what we saw of it proves nothing."""
        kind = NoAnswerError if self._offers_tools() else NotRunError
        return kind("connection", message, details={"usage": self.reply.usage})

    def _answered(self, error: anthropic.APIStatusError) -> ChainstayError:
        in_stream = error.status_code == 200
        status = _STATUS_OF_EVENT.get(str(error.type), 500) if in_stream else error.status_code
        said = self._quote(str(error.api_message or ""))
        details: dict[str, Any] = {"status": status, "request_id": error.request_id, "usage": self.reply.usage}
        spent = (error.error_code or "").endswith("spend_limit_reached") or (status == 400 and _NO_CREDIT.search(said))
        code, cause, advice = self._meaning(402 if spent else status, said)
        where = "in the middle of the stream" if in_stream else f"HTTP {status}"
        message = f"{cause} ({where}){f': {said}' if said else ''}. {advice}"

        if in_stream:
            # The stream reports every call before the error, except one left over from a paused turn.
            resumed = self.request["messages"][-1]["role"] == "assistant"
            may_have_run = bool(self.reply.connector_calls) or resumed
        else:
            may_have_run = status >= 500 and status != 529
        wait = retry_after(error.response.headers)
        if may_have_run and self._offers_tools():
            return NoAnswerError(code, message, retry_after=wait, details=details)
        passing = status in (408, 409, 429) or status >= 500
        if passing and not spent and error.response.headers.get("x-should-retry") != "false":
            return NotRunError(code, message, retry_after=wait, details=details)
        return _refusal(ChainstayError(code, message, details=details), status, said)

    def _meaning(self, status: int, said: str) -> tuple[Code, str, str]:
        if status in (400, 424) and self._servers():
            if _MCP_REFUSED.search(said):
                return "auth", "An MCP server turned Anthropic away", "Check that server's `authorization_token`."
            if status == 424 or _MCP_UNREACHED.search(said):
                advice = "Its connector reaches only public https servers; set `via: worker` to call from the worker."
                return "connection", "Anthropic could not reach an MCP server", advice
        if status in _MEANINGS:
            return _MEANINGS[status]
        if status >= 500:
            return "model_error", "Anthropic's API failed", _LATER
        return "model_error", "Anthropic rejected the request", "Correct the step's settings."

    def _servers(self) -> Iterable[Json]:
        return self.request.get("mcp_servers") or ()

    def _offers_tools(self) -> bool:
        """Whether the request lets Anthropic's connector call any tool."""
        return any(
            config.get("enabled", True)
            for tool in self.request.get("tools") or ()
            if tool.get("type") == "mcp_toolset"
            for config in (tool.get("default_config") or {}, *(tool.get("configs") or {}).values())
        )

    def _quote(self, text: str) -> str:
        """Someone else's words, fit for a message that is kept in a run's history."""
        for server in self._servers():
            text = text.replace(server["url"], f"({server['name']})")
        for secret in (self.api_key, *(server.get("authorization_token") for server in self._servers())):
            if secret:
                text = re.sub(rf"(?<![A-Za-z]){re.escape(secret)}(?![A-Za-z])", "[hidden]", text)
        return " ".join(text.split())[:600].rstrip(".")


def _refusal(failure: ChainstayError, status: int, said: str) -> ChainstayError:
    if status == 413:
        return RefusedError(failure, "length")
    faults = [fault for fault, wording in _FAULTS.items() if status == 400 and wording.search(said)]
    return RefusedError(failure, faults[0]) if faults else failure
