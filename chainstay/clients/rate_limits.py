"""Finds a rate limit that a server reports in an error's code or words. That is no proof that the call did not run."""

import re
from collections.abc import Mapping
from typing import Any

from chainstay.clients.retry_after import retry_after

_CODES = (429, -429, -32029, -32429)
_LIMITED = re.compile(
    r"rate.?limited|rate(?:.?limits?)?.(?:has been |was )?(?:exceeded|reached|hit|error)|too.?many.?requests"
    r"|(?:exceeded|reached|hit|over) (?:\w+ ){0,3}rate.?limit|rate[ -]limit(?: ?[:(.!]| of \d|$)"
    r"|\bthrottl(?:ed|ing)|resource.?exhausted|\bslow.?down\b|(?:http|status|error|code)\W{0,4}429\b",
    re.I,
)
_QUOTA = re.compile(r"\b(?:quota|limit)", re.I)
_DELAY = re.compile(
    r"(?:(?:retry|try again|available|resets?).?(?:after|in|delay)|please wait)"
    r".?(?P<before>ms|millis)?[a-z]*\W{0,4}(?P<amount>\d{1,9}(?:\.\d+)?) ?(?P<after>ms|millis|m|h)?",
    re.I,
)
_DELAY_FIELD = re.compile(r"retry.?(?:after|delay)\w*\W{0,4}\d", re.I)
_SECONDS = {"ms": 0.001, "millis": 0.001, "m": 60, "h": 3600, "": 1}


def is_rate_limit(text: str, code: int | None = None, data: Any = None) -> bool:
    """An error whose data names a wait counts too, and so does a quota that comes back after one."""
    said = _searched(text, data)
    names_wait = _DELAY_FIELD.search(_searched("", data)) or (_QUOTA.search(said) and _DELAY.search(said))
    return code in _CODES or bool(names_wait or _LIMITED.search(said))


def delay(text: str, data: Any = None, headers: Mapping[str, str] | None = None) -> float | None:
    """The seconds asked for, as in a Retry-After header, `{"retryAfterMs": 1500}` or "try again in 2 minutes"."""
    wait, found = retry_after(headers or {}), _DELAY.search(_searched(text, data))
    if wait is None and found:
        return float(found["amount"]) * _SECONDS[(found["before"] or found["after"] or "").lower()]
    return wait


def _searched(text: str, data: Any) -> str:
    return f"{data!s:.2000} {text:.2000}"
