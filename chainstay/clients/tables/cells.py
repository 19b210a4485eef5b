"""Values as the text of a cell."""

import math
from decimal import Decimal
from typing import Any

from chainstay.exact_json import encode


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    # The encoder gives the same text, several times more slowly.
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | Decimal) or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    return encode(value)
