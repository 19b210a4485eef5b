from typing import Literal

from chainstay.flow.fields import Duration, Text
from chainstay.flow.step import CallStep


class WaitFor(CallStep):
    """Waits for a named event, such as a payment's callback, and holds no worker. Output: `result`, its value."""

    activity = "chainstay.wait_for"
    effect = "none"
    instant = True
    outputs = ("result",)
    refused = ("once", "repeat", "rows_per_call")

    type: Literal["wait_for"] = "wait_for"
    event: Text
    """Its name. With `for_each`, give each row a name of its own."""
    deadline: Duration | None = None
    """After this long, or else `timeout`, the step fails with `timeout`."""

    def target(self) -> str:
        return f"the event {self.event}"
