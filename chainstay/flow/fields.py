"""Building blocks of the file format."""

import math
import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, WithJsonSchema

from chainstay.json_values import dumps, loads

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = r"(\d+(?:\.\d+)?) *(ms|s|m|h|d|w) *"
_LONGEST = 3650 * _UNITS["d"]


def seconds(value: Any) -> float:
    """A duration: seconds, or text such as `500ms`, `10m` or `1h30m`."""
    total = math.nan
    if isinstance(value, str) and re.fullmatch(f"(?:{_PART})+", value.strip()):
        total = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_PART, value))
    elif type(value) in (int, float, Decimal) or (isinstance(value, str) and re.fullmatch(r" *\d+(\.\d+)? *", value)):
        total = float(value)
    if not 0 <= total <= _LONGEST:
        raise ValueError(
            f"{value!r} is not a duration; give seconds, or text such as 500ms, 10m or 2d, up to ten years"
        )
    return total


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _printed(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool | int | float | Decimal) else value


def _expression(value: Any) -> Any:
    bare = isinstance(value, str) and "{{" not in value and "{%" not in value and "${" not in value
    return f"{{{{ {value.strip()} }}}}" if bare else value


Duration = Annotated[float, BeforeValidator(seconds), WithJsonSchema({"type": ["number", "string"]})]
Names = Annotated[
    list[str], BeforeValidator(_listed), WithJsonSchema({"type": ["array", "string"], "items": {"type": "string"}})
]
Text = Annotated[str, BeforeValidator(_printed), WithJsonSchema({"type": ["string", "number", "boolean"]})]
"""Text that YAML may have read as a number or as true or false."""
Columns = dict[Text, Literal["string", "integer", "number", "boolean", "date"]]
Condition = Annotated[bool | str, BeforeValidator(_expression)]


class Spec(BaseModel):
    """A part of a file. An unknown key is an error, since it is usually a misspelt one."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, serialize_by_alias=True, defer_build=True
    )

    def as_written(self, exclude: set[str] | None = None) -> dict[str, Any]:
        """The fields that were set, as JSON values. Pydantic's own JSON mode would make text of a long number."""
        return loads(dumps(self.model_dump(exclude_unset=True, exclude=exclude)))  # type: ignore[no-any-return]
