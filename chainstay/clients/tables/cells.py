"""Values as the text of a cell."""

import json
import math
from typing import Any

as_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    # The encoder gives the same text, several times more slowly.
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    return as_json(value)
