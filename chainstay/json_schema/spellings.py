"""Numbers, dates and booleans as spreadsheets spell them. Text that spells none comes back as it is."""

import re
from contextlib import suppress
from datetime import date, time
from decimal import Decimal


class UnclearError(Exception):
    """Text that has no single, exact reading. The message continues a sentence that starts with the text."""


_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

_PLAIN = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+(?:[eE][+-]?\d{1,3})?", re.ASCII)
_ONE_GROUP = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_GROUPED = re.compile(
    r"(?P<whole>[+-]?[1-9]\d{0,2}(?P<mark>[,. '\u2019\u00a0\u2009\u202f])\d{3}(?:(?P=mark)\d{3})*"
    r"|[+-]?[1-9]\d?(?:,\d\d)+,\d{3})"  # lakh and crore
    r"(?:(?!(?P=mark))[.,](?P<fraction>\d+))?",
    re.ASCII,
)
_SHORTENED = re.compile(r"[+-]?\d[.,]\d+E\+[1-9]\d", re.ASCII)
_LONGEST_NUMBER = 1000

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: month for month, name in enumerate(_MONTH_NAMES.split(), 1) for size in (3, 4, None)}
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:T\S+)?")
_SERIAL = re.compile(r"\d{5}(?:[.,]\d+)?")
_DATE = re.compile(
    r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ]+(\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ]+(\d{1,4})"
    r"(?:[T, ]+(\d{1,2}):(\d\d)(?::(\d\d)(\.\d+)?)? ?([ap]m)? ?(Z|[+-]\d\d:\d\d)?)?",
    re.ASCII | re.IGNORECASE,
)


def boolean(text: str) -> bool | str:
    return _BOOLEANS.get(text.strip().lower(), text)


def integer(text: str) -> int | str:
    if len(text) < 19 and text.isascii() and text.isdigit():
        return int(text)
    plain = _plain(text)
    if plain is None:
        return text
    exact = Decimal(plain)
    if exact != int(exact):
        return text
    if _ONE_GROUP.fullmatch(text.strip()):
        raise UnclearError(f"could be {int(exact)} or {plain.replace('.', '')}. Write the one you mean")
    if _SHORTENED.fullmatch(text.strip()):
        raise UnclearError("is a long number that a spreadsheet has rounded. Write out all of its digits")
    return int(exact)


def number(text: str) -> int | float | str:
    plain = _plain(text)
    if plain is None:
        return text
    if plain.lstrip("+-").isdigit():
        return int(plain)
    nearest = float(plain)
    if len(plain) > 15 or "e" in plain or "E" in plain:
        exact = Decimal(plain)
        digits = len(exact.as_tuple().digits)
        if exact not in (Decimal(repr(nearest)), Decimal(f"{nearest:.{digits - 1}e}")):
            raise UnclearError("cannot be sent as a number without changing it. Round it to 15 digits or fewer")
    return nearest


def _plain(text: str) -> str | None:
    """The number with a decimal point and no grouping, or None if the text is no number."""
    text = text.strip().replace("\u2212", "-")
    if len(text) > _LONGEST_NUMBER:
        return None
    if _PLAIN.fullmatch(text):
        return text
    if _ONE_GROUP.fullmatch(text):
        raise UnclearError(f"could be {text.replace(',', '')} or {text.replace(',', '.')}. Write the one you mean")
    if _DECIMAL_COMMA.fullmatch(text):
        return text.replace(",", ".")
    if match := _GROUPED.fullmatch(text):
        whole = match["whole"].replace(match["mark"] or ",", "")
        return f"{whole}.{match['fraction']}" if match["fraction"] else whole
    return None


def iso_date(text: str, *, with_time: bool) -> str:
    if _ISO.fullmatch(text):
        return text
    if _ISO.fullmatch(text.strip()):
        return text.strip()
    if _SERIAL.fullmatch(text.strip()):
        raise UnclearError("looks like a spreadsheet's number for a date. Format the cell as a date")
    match = _DATE.fullmatch(text.strip())
    if not match or not all(part.isdigit() or part.lower() in _MONTHS for part in match.groups()[:3]):
        return text
    day = _day(*match.groups()[:3])
    hour, minute, second, fraction, half, zone = match.groups("")[3:]
    hours = int(hour or 0)
    if half and hours <= 12:
        hours = hours % 12 + (12 if half.lower() == "pm" else 0)
    try:
        clock = time(hours, int(minute or 0), int(second or 0))
    except ValueError:
        raise UnclearError("has a time of day that does not exist. Correct it") from None
    if with_time:
        return f"{day}T{clock}{fraction}{zone.upper()}"
    if clock != time() or fraction.strip(".0"):
        raise UnclearError(f"has a time of day, but only a date is taken. Write {day}")
    return str(day)


def _day(first: str, second: str, third: str) -> date:
    if len(first) == 4 and first.isdigit():
        orders = [(first, second, third)]
    elif len(third) == 4:
        orders = [(third, second, first), (third, first, second)]
    else:
        raise UnclearError("has no four-digit year. Write it as YYYY-MM-DD")
    readings = set()
    for year, month, day in orders:
        with suppress(ValueError):
            readings.add(date(int(year), _MONTHS.get(month.lower()) or int(month), int(day)))
    if not readings:
        raise UnclearError("is not a day in the calendar. Write it as YYYY-MM-DD")
    if len(readings) > 1:
        raise UnclearError(f"could be {' or '.join(map(str, sorted(readings)))}. Write the one you mean")
    return readings.pop()
