"""Numbers, dates and booleans as spreadsheets spell them. Text that spells none comes back as it is."""

import json
import re
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from chainstay.exact_json import fraction
from chainstay.notation import Notation, notation_of


class UnclearError(ValueError):
    """Text that has no single reading. `why` continues a sentence that starts with the text."""

    def __init__(self, text: str, why: str) -> None:
        super().__init__(f"{json.dumps(text[:80], ensure_ascii=False)} {why}")
        self.details: dict[str, Any] | None = None


class OpenColumnError(UnclearError):
    """The fault is the whole column's, so the message is the same for each of its cells."""

    def __init__(self, notation: Notation, readings: str, options: str) -> None:
        why = f"in the column {notation.column!r} could {readings}, and the file does not show which. Give {options}"
        super().__init__(notation.example, why)
        self.details = {"column": notation.column}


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


def is_number(text: object) -> bool:
    """Whether it is text that spells a number, in one reading or two."""
    return isinstance(text, str) and _plain(text, ".") is not None


def integer(text: str) -> int | str:
    if len(text) < 19 and text.isascii() and text.isdigit():
        return int(text)
    bare, notation = _bare(text), notation_of(text)
    if _ONE_GROUP.fullmatch(bare) and not (notation and notation.decimal):
        # Outside a table, `1.250` has its JSON meaning.
        if notation.uneven if notation else "," in bare and not bare.endswith("000"):
            return int(re.sub("[.,]", "", bare))
        if notation or bare.endswith("000"):
            raise _two_numbers(text)
    plain = _plain(text)
    if plain is None:
        return text
    exact = Decimal(plain)
    if exact != int(exact):
        return text
    if _SHORTENED.fullmatch(bare):
        raise UnclearError(text, "is a long number that a spreadsheet has rounded. Write out all of its digits")
    return int(exact)


def number(text: str) -> int | float | Decimal | str:
    plain = _plain(text)
    if plain is None:
        return text
    try:
        return int(plain) if plain.lstrip("+-").isdigit() else fraction(plain)
    except ValueError:
        raise UnclearError(text, "cannot be sent as a number without changing it") from None


def decimal_mark(text: str) -> str | None:
    """The decimal mark that a number's spelling proves: `,` for both `12,50` and `1.250.000`."""
    bare = _bare(text)
    if _ONE_GROUP.fullmatch(bare) or not is_number(bare):
        return None
    marks = re.findall("[.,]", bare)
    if len(marks) > 1 and marks[0] == marks[-1]:
        return "," if marks[0] == "." else "."
    return marks[-1] if marks else None


def _bare(text: str) -> str:
    return text.strip().replace("\u2212", "-")


def _plain(text: str, decimal: str | None = None) -> str | None:
    """The number with a decimal point and no grouping, or None if the text is no number."""
    bare = _bare(text)
    if len(bare) > _LONGEST_NUMBER:
        return None
    if _ONE_GROUP.fullmatch(bare):
        notation = notation_of(text)
        decimal = decimal or (notation.decimal if notation else "." if "." in bare else None)
        if decimal is None:
            raise _two_numbers(text)
        return bare.replace(",", ".") if decimal in bare else re.sub("[.,]", "", bare)
    if _PLAIN.fullmatch(bare):
        return bare
    if _DECIMAL_COMMA.fullmatch(bare):
        return bare.replace(",", ".")
    if match := _GROUPED.fullmatch(bare):
        whole = match["whole"].replace(match["mark"] or ",", "")
        return f"{whole}.{match['fraction']}" if match["fraction"] else whole
    return None


def _two_numbers(text: str) -> UnclearError:
    if notation := notation_of(text):
        options = "the decimal mark: `--decimal .` or `--decimal ,` (`decimal` on read_table)"
        return OpenColumnError(notation, "have a decimal mark or a thousands separator", options)
    whole, rest = re.split("[.,]", _bare(text))
    readings = f"{whole} or {whole}000" if rest == "000" else f"{whole}{rest} or {whole}.{rest}"
    return UnclearError(text, f"could be {readings}. Write the one you mean")


def iso_date(text: str, *, with_time: bool) -> str:
    if _ISO.fullmatch(text):
        return text
    if _ISO.fullmatch(text.strip()):
        return text.strip()
    if _SERIAL.fullmatch(text.strip()):
        raise UnclearError(text, "looks like a spreadsheet's number for a date. Format the cell as a date")
    match = _DATE.fullmatch(text.strip())
    if not match or not all(part.isdigit() or part.lower() in _MONTHS for part in match.groups()[:3]):
        return text
    day = _day(text, *match.groups()[:3])
    hour, minute, second, fraction, half, zone = match.groups("")[3:]
    hours = int(hour or 0)
    if half and hours <= 12:
        hours = hours % 12 + (12 if half.lower() == "pm" else 0)
    try:
        clock = time(hours, int(minute or 0), int(second or 0))
    except ValueError:
        raise UnclearError(text, "has a time of day that does not exist. Correct it") from None
    if with_time:
        return f"{day}T{clock}{fraction}{zone.upper()}"
    if clock != time() or fraction.strip(".0"):
        raise UnclearError(text, f"has a time of day, but only a date is taken. Write {day}")
    return str(day)


def moment(text: str) -> datetime | None:
    """The date and time that text spells in any of these ways, or None."""
    written = iso_date(text, with_time=True)
    with suppress(ValueError):
        return datetime.fromisoformat(written)
    return None


def _day(text: str, first: str, second: str, third: str) -> date:
    if len(first) == 4 and first.isdigit():
        orders = [(first, second, third)]
    elif len(third) == 4:
        orders = [(third, second, first), (third, first, second)]
    else:
        raise UnclearError(text, "has no four-digit year. Write it as YYYY-MM-DD")
    readings = set()
    for year, month, day in orders:
        with suppress(ValueError):
            readings.add(date(int(year), _MONTHS.get(month.lower()) or int(month), int(day)))
    if not readings:
        raise UnclearError(text, "is not a day in the calendar. Write it as YYYY-MM-DD")
    if len(readings) > 1 and (notation := notation_of(text)):
        if notation.dates is None:
            options = "the order: `--dates dmy` or `--dates mdy` (`dates` on read_table)"
            raise OpenColumnError(notation, "have the day or the month first", options)
        day, month = (first, second) if notation.dates == "dmy" else (second, first)
        return date(int(third), int(month), int(day))
    if len(readings) > 1:
        raise UnclearError(text, f"could be {' or '.join(map(str, sorted(readings)))}. Write the one you mean")
    return readings.pop()
