from typing import Any, Literal, Self

from pydantic import model_validator

from chainstay.flow.fields import Duration, Names, Text
from chainstay.flow.step import CallStep


class Approval(CallStep):
    """Waits for a person; a denial fails the step with `denied`. Output: `approved`, `by` and `reason`.

    With `for_each` the person approves, rejects or corrects each row. A rejected row is marked `denied`, and the step
    completes.
    """

    activity = "chainstay.approval"
    effect = "none"
    instant = True
    outputs = ("approved", "by", "reason")
    verbatim = ("notify", "edit")
    refused = ("select", "mode", "into", "overwrite", "first_only", "once", "fail_when", "repeat", "rows_per_call")

    type: Literal["approval"] = "approval"
    message: Text
    """What to ask."""
    edit: dict[str, dict[str, Any]] = {}
    """With `for_each`, the columns that the person may correct, each with a JSON Schema."""
    deadline: Duration | None = None
    """Waiting this long, or else `timeout`, is a denial."""
    notify: str | None = None
    """A flow to start when the wait begins."""
    overwrite: bool | Names = True

    @model_validator(mode="after")
    def _edit_needs_rows(self) -> Self:
        if self.edit and self.for_each is None:
            raise ValueError("`edit` has no effect without `for_each`")
        return self

    def value(self, output: Any) -> Any:
        return output

    def flows_used(self) -> list[str]:
        return [self.notify] if self.notify else []
