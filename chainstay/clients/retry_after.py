"""Whether an HTTP response is a rate limit, and the wait that it asks for."""

import math
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

_UNIX_TIME = 1e9
"""A larger number is a moment, in seconds or milliseconds, and not a length of time."""


def is_throttled(status: int, headers: Mapping[str, str]) -> bool:
    """Whether the request was turned away for now. Some services, such as GitHub, say so with a 403 and a wait."""
    return status == 429 or (status == 403 and retry_after(headers) is not None)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Seconds to wait, from `retry-after-ms`, `retry-after` (seconds or a date) or the reset of a spent limit."""
    found = {name.lower(): value for name, value in headers.items()}
    if (milliseconds := _number(found.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    if (text := found.get("retry-after")) is None:
        return _until_reset(found)
    seconds = _number(text)
    return _until(text) if seconds is None else seconds


def _until_reset(headers: dict[str, str]) -> float | None:
    """Services name the reset in every response, so it counts only where they do not say that calls remain."""
    for prefix in ("ratelimit", "x-ratelimit", "x-rate-limit"):
        reset = _number(headers.get(f"{prefix}-reset", ""))
        if reset is not None and headers.get(f"{prefix}-remaining", "0") == "0":
            moment = reset / 1000 if reset > 1000 * _UNIX_TIME else reset
            return max(0.0, moment - time.time()) if reset > _UNIX_TIME else reset
    return None


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def _until(text: str) -> float | None:
    try:
        moment = parsedate_tz(text)
        return max(0.0, mktime_tz(moment) - time.time()) if moment else None
    except (ValueError, OverflowError):
        return None
