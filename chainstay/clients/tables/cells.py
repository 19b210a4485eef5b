"""Values as the text of a cell."""

import json
from typing import Any

as_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    return str(value) if type(value) is int else as_json(value)
