"""Whether an HTTP response is a rate limit, and the wait that it asks for."""

import math
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz


def is_throttled(status: int, headers: Mapping[str, str]) -> bool:
    """Whether the request was turned away for now. Some services, such as GitHub, say so with a 403 and a wait."""
    return status == 429 or (status == 403 and retry_after(headers) is not None)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Seconds to wait, from `retry-after-ms` or `retry-after` (seconds or a date). None if neither can be read."""
    found = {name.lower(): value for name, value in headers.items()}
    if (milliseconds := _number(found.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    text = found.get("retry-after", "")
    seconds = _number(text)
    return _until(text) if seconds is None else seconds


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
