"""JSON parsing that keeps long integers whole and refuses NaN and infinity."""

import json
import math
from collections.abc import Callable
from typing import Any


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text[:40]} is not a number that JSON can carry")
    return number


def decoder(build_object: Callable[[list[tuple[str, Any]]], Any] | None = None) -> json.JSONDecoder:
    return json.JSONDecoder(parse_float=_finite, parse_constant=_finite, object_pairs_hook=build_object)


_decode = decoder().decode


def parsed_or_text(text: str) -> Any:
    """The value that `text` spells in JSON, or else `text` itself."""
    try:
        return _decode(text)
    except (ValueError, RecursionError):
        return text
