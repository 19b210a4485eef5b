"""The filters for dates, regular expressions, base64 and the printing of numbers."""

import base64
import binascii
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from chainstay.json_schema import spellings
from chainstay.json_values import shorten
from chainstay.templates import quota
from chainstay.templates.arithmetic import is_number, numeric

_MOST_DECIMALS = 100
_ROUNDING = Context(prec=1500, rounding=ROUND_HALF_UP)


def _moment(value: Any) -> datetime:
    """From seconds since 1970, or a date in any spelling that a cell may have."""
    if is_number(value):
        return datetime.fromtimestamp(float(value), UTC)
    if moment := isinstance(value, str) and spellings.moment(value):
        return moment
    raise ValueError(f"{shorten(value, 60)!r} is not a date. Give its form with `parse_date`.")


def _in_zone(moment: datetime, zone: str) -> datetime:
    try:
        place = ZoneInfo(zone)
    except (ZoneInfoNotFoundError, OSError):
        raise ValueError(f"there is no time zone {zone!r}. Use a name such as Europe/Berlin.") from None
    return moment.astimezone(place) if moment.tzinfo else moment.replace(tzinfo=place)


def _date(value: Any, format: str = "%Y-%m-%d", zone: str | None = None) -> str:
    return (_in_zone(_moment(value), zone) if zone else _moment(value)).strftime(format)


def _parse_date(value: Any, format: str) -> str:
    moment = datetime.strptime(str(value).strip(), format)
    return (moment if re.search("%[HIMSXcTR]", format) else moment.date()).isoformat()


def _add_time(value: Any, **amounts: Any) -> str:
    if unknown := amounts.keys() - {"weeks", "days", "hours", "minutes", "seconds"}:
        raise ValueError(f"add_time takes weeks, days, hours, minutes and seconds, not {min(unknown)}")
    span = timedelta(**{unit: numeric(amount) for unit, amount in amounts.items()})
    moment = _moment(value) + span
    only_days = isinstance(value, str) and ":" not in value and not span % timedelta(days=1)
    return date.isoformat(moment) if only_days else moment.isoformat()


def _timestamp(value: Any, zone: str = "UTC") -> int | float:
    seconds = _in_zone(_moment(value), zone).timestamp()
    return int(seconds) if seconds.is_integer() else seconds


def _number_format(value: Any, decimals: int = 2, point: str = ".", thousands: str = ",") -> str:
    number = numeric(value)
    if not is_number(number):
        raise ValueError(f"{shorten(value, 60)!r} is not a number")
    quota.allow(abs(decimals), _MOST_DECIMALS)
    quota.allow(len(thousands), _MOST_DECIMALS)
    rounded = Decimal(str(number)).quantize(Decimal(1).scaleb(-decimals), context=_ROUNDING)
    return f"{rounded or abs(rounded):,f}".translate({ord(","): thousands, ord("."): point})


@contextmanager
def _compiled(pattern: str) -> Iterator[Any]:
    """Unlike `re`, the `regex` package can stop a match that would run for ever."""
    import regex

    # It unrolls counted repeats when it compiles, so nested ones multiply.
    size = 1
    for count in re.findall(r"\)[?+]?\{(\d+)", pattern):
        size *= max(int(count), 1)
    quota.allow(size * max(map(int, re.findall(r"\{(\d+)", pattern)), default=1), 1_000_000)
    try:
        yield regex.compile(pattern)
    except regex.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    except TimeoutError:
        raise quota.exhausted() from None


def _found(match: Any) -> Any:
    """The match, or its one group, or the list of its groups."""
    groups = match.groups()
    return match[0] if not groups else groups[0] if len(groups) == 1 else list(groups)


def _limits() -> dict[str, Any]:
    """`concurrent` lets other threads run during a match, the event loop's among them."""
    return {"timeout": quota.seconds_left(), "concurrent": True}


def _regex_test(text: str, pattern: str) -> bool:
    with _compiled(pattern) as compiled:
        return compiled.search(text, **_limits()) is not None


def _regex_search(text: str, pattern: str) -> Any:
    with _compiled(pattern) as compiled:
        match = compiled.search(text, **_limits())
        return match and _found(match)


def _regex_findall(text: str, pattern: str) -> list[Any]:
    with _compiled(pattern) as compiled:
        return [_found(match) for match in quota.paced(compiled.finditer(text, **_limits()))]


def _regex_replace(text: str, pattern: str, replacement: str = "", count: int = 0) -> str:
    size = len(text)

    def expand(match: Any) -> str:
        nonlocal size
        quota.allow(size + len(match[0]) * replacement.count("\\"))
        piece: str = match.expand(replacement)
        size += len(piece) - len(match[0])
        quota.allow(size)
        return piece

    # In Jinja's quotes `\1` is the control character 1, which nobody who writes it here means.
    replacement = re.sub("[\x01-\x07]", lambda found: f"\\g<{ord(found[0])}>", replacement)
    with _compiled(pattern) as compiled:
        return str(compiled.sub(expand, text, count=count, **_limits()))


def _b64encode(text: str, url: bool = False) -> str:
    quota.allow(len(text) * 4 / 3)
    return (base64.urlsafe_b64encode if url else base64.b64encode)(text.encode()).decode()


def _b64decode(text: str) -> str:
    """Takes both alphabets, with or without padding and line breaks."""
    bare = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(bare + "=" * (-len(bare) % 4), validate=True).decode()
    except UnicodeDecodeError:
        raise ValueError("the base64 holds bytes that are not UTF-8 text. Pass it on undecoded.") from None
    except (binascii.Error, ValueError):
        raise ValueError(f"{shorten(text, 60)!r} is not base64") from None


ON_VALUES: dict[str, Callable[..., Any]] = {
    "add_time": _add_time,
    "date": _date,
    "number_format": _number_format,
    "parse_date": _parse_date,
    "timestamp": _timestamp,
}
ON_TEXT: dict[str, Callable[..., Any]] = {
    "b64decode": _b64decode,
    "b64encode": _b64encode,
    "regex_findall": _regex_findall,
    "regex_replace": _regex_replace,
    "regex_search": _regex_search,
    "regex_test": _regex_test,
}
