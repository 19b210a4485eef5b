from typing import Any, Literal

from pydantic import field_validator

from chainstay.flow.fields import seconds
from chainstay.flow.step import Step


class Wait(Step):
    """Waits on a durable timer. Output: `seconds`."""

    activity = "chainstay.wait"
    effect = "none"
    outputs = ("seconds",)
    instant = True

    type: Literal["wait"] = "wait"
    duration: float | str
    """A duration, or a template that gives one."""

    @field_validator("duration")
    @classmethod
    def _readable(cls, duration: float | str) -> float | str:
        if "{" not in str(duration):
            seconds(duration)
        return duration

    def value(self, output: Any) -> Any:
        return output
