"""JSON whose numbers keep every digit. One that a float would round is a `Decimal`; NaN and infinity are refused."""

import gc
import json
import math
import re
import secrets
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any, AnyStr

_SMALLEST_EXPONENT = -1000
_LONG = 1_000_000
_SHAPES = bytes.maketrans(b"123456789.E", b"0000000000e")
_STRING_OR_FRACTION = re.compile(rb'"(?:[^"\\]++|\\.)*+"|(-?\d++(?:\.\d++)?+(?:[eE][-+]?\d++)?+|NaN|-?Infinity)')
_STARTS_AS_JSON = re.compile(r'\s*(?:[-\d"{\[]|true|false|null)')
_QUOTED_DECIMAL = re.compile(rb'"-?\d(?:[\d.]{15}|[\d.]*E-\d{3})')
_TAG = f"decimal-{secrets.token_hex(12)}:"  # Random, so that no data passes for a tagged number.
_TAGGED = re.compile(rb'"%s([^"]*)"' % _TAG.encode())


def fraction(text: str) -> float | Decimal:
    """A number written with a point or an exponent: a float if that prints as the same number."""
    nearest = float(text)
    if not math.isfinite(nearest):
        raise ValueError(f"{text[:40]} is not a number that JSON can carry")
    if repr(nearest) == text or (len(text) < 16 and "e" not in text and "E" not in text):
        return nearest
    try:
        exact = Decimal(text)
        if exact == Decimal(repr(nearest)):
            return nearest
        if exact.adjusted() >= _SMALLEST_EXPONENT:
            return exact
    except InvalidOperation:
        pass
    raise ValueError(f"{text[:40]} is not a number that JSON can carry")


def decoder(build_object: Callable[[list[tuple[str, Any]]], Any] | None = None) -> json.JSONDecoder:
    return json.JSONDecoder(parse_float=fraction, parse_constant=fraction, object_pairs_hook=build_object)


decode = decoder().decode
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def encode(value: Any) -> str:
    """As `json.dumps`, which takes no `Decimal`."""
    try:
        return _encode(value)
    except TypeError:
        return untag_json(_encode(tagged(value)).encode()).decode()


def quickly(parse: Callable[[AnyStr], Any], text: AnyStr) -> Any:
    """JSON has no cycles, and the garbage collector would spend most of a long parse looking for them."""
    if len(text) < _LONG or not gc.isenabled():
        return parse(text)
    gc.disable()
    try:
        return parse(text)
    finally:
        gc.enable()


def parsed_or_text(text: str) -> Any:
    """The value that `text` spells in JSON, or else `text` itself."""
    if not _STARTS_AS_JSON.match(text):
        return text
    try:
        return quickly(decode, text)
    except (ValueError, RecursionError):
        return text


def may_be_rounded(content: bytes) -> bool:
    """A quick test. When false, a parser that makes floats changes no number in this JSON."""
    shape = content.translate(_SHAPES)
    return b"0" * 16 in shape or b"0e-000" in shape


def may_be_quoted(content: bytes) -> bool:
    """A quick test. When false, pydantic has written no `Decimal` in this JSON, which it does as a string."""
    return _QUOTED_DECIMAL.search(content) is not None


# Libraries that round a long number or put quotes round it are given it as a tagged string, which they leave alone.


def tagged(value: Any) -> Any:
    """The value with each `Decimal` as a tagged string. `untag_json` makes numbers of them in the written JSON."""
    if isinstance(value, dict):
        return {key: tagged(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [tagged(item) for item in value]
    return f"{_TAG}{value}" if isinstance(value, Decimal) and value.is_finite() else value


def untag_json(content: bytes) -> bytes:
    return _TAGGED.sub(rb"\1", content)


def tag_json(content: bytes) -> bytes:
    """JSON with each number that a float would round as a tagged string. `untagged` undoes it in the parsed value."""

    def tag(match: re.Match[bytes]) -> bytes:
        number = match[1]
        if not number or number.lstrip(b"-").isdigit():
            return match[0]
        try:
            exact = fraction(number.decode())
        except ValueError:
            return b'"%s"' % number  # No number can hold it, but text keeps it from becoming null.
        return f'"{_TAG}{exact}"'.encode() if isinstance(exact, Decimal) else number

    is_plain = not (may_be_rounded(content) or b"NaN" in content or b"Infinity" in content)
    return content if is_plain else _STRING_OR_FRACTION.sub(tag, content)


def untagged(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: untagged(item) for key, item in value.items()}
    if isinstance(value, list):
        return [untagged(item) for item in value]
    return Decimal(value[len(_TAG) :]) if isinstance(value, str) and value.startswith(_TAG) else value
