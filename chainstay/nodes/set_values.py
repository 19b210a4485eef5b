from typing import Any, Literal, Self

from pydantic import model_validator

from chainstay.flow.fields import Names
from chainstay.flow.step import CallStep


class SetValues(CallStep):
    """Names values, or with `for_each` sets columns. Output: the values."""

    activity = "chainstay.set_values"
    effect = "none"
    instant = True

    type: Literal["set"] = "set"
    values: dict[str, Any] | str = {}
    """Values and templates, or one template. A step that only has `keep` needs none."""
    overwrite: bool | Names = True
    """`false`, or a list of the only columns whose filled cells it replaces."""

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not self.model_fields_set & {"values", "keep"}:
            raise ValueError("`values` is missing. Add it")
        return self

    def output_keys(self) -> tuple[str, ...] | None:
        as_written = self.for_each is None and not self.select and not self.repeat
        return tuple(self.values) if as_written and isinstance(self.values, dict) else super().output_keys()

    def value(self, output: Any) -> Any:
        return output

    def with_value(self, output: Any, value: Any) -> Any:
        return value
