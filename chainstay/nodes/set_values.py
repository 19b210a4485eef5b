from typing import Any, Literal

from chainstay.flow.step import CallStep


class SetValues(CallStep):
    """Names values, or with `for_each` adds columns. Output: the values."""

    activity = "set_values"
    instant = True

    type: Literal["set"] = "set"
    values: dict[str, Any] | str
    """Values and templates, or one template."""

    def value(self, output: Any) -> Any:
        return output

    def with_value(self, output: Any, value: Any) -> Any:
        return value
