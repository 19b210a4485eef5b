"""Finds a rate limit that a server reports in an error's code or words. That is no proof that the call did not run."""

import re
from collections.abc import Mapping
from typing import Any

from chainstay.clients.retry_after import retry_after

_CODES = (429, -32029)
_LIMITED = re.compile(
    r"rate.?limited|rate.?limit.(?:has been |was )?(?:exceeded|reached|hit|error)|too.?many.?requests"
    r"|(?:exceeded|reached|hit) (?:\w+ ){0,3}rate.?limit|(?:http|status)\W{0,3}(?:code\W{0,3})?429\b",
    re.I,
)
_DELAY = re.compile(
    r"(?:retry|try again).?(?:after|in|delay).?(?P<before>ms|millis)?[a-z]*\W{0,4}(?P<amount>\d{1,9}(?:\.\d+)?)"
    r" ?(?P<after>ms|millis|m|h)?",
    re.I,
)
_SECONDS = {"ms": 0.001, "millis": 0.001, "m": 60, "h": 3600, "": 1}


def is_rate_limit(text: str, code: int | None = None, data: Any = None) -> bool:
    return code in _CODES or _LIMITED.search(_searched(text, data)) is not None


def delay(text: str, data: Any = None, headers: Mapping[str, str] | None = None) -> float | None:
    """The seconds asked for, as in `{"retryAfterMs": 1500}`, "try again in 2 minutes" or a Retry-After header."""
    if found := _DELAY.search(_searched(text, data)):
        return float(found["amount"]) * _SECONDS[(found["before"] or found["after"] or "").lower()]
    return retry_after(headers or {})


def _searched(text: str, data: Any) -> str:
    return f"{data!s:.2000} {text:.2000}"
