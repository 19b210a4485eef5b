from typing import Literal

from chainstay.flow.fields import Duration
from chainstay.nodes.base.message_step import MessageStep


class Approval(MessageStep):
    """Waits for a person; a denial fails the step with `denied`. Output: `approved`, `by` and `reason`."""

    activity = "chainstay.approval"
    outputs = ("approved", "by", "reason")
    verbatim = ("notify",)

    type: Literal["approval"] = "approval"
    deadline: Duration | None = None
    """Waiting this long, or else `timeout`, is a denial."""
    notify: str | None = None
    """A flow to start when the wait begins."""

    def flows_used(self) -> list[str]:
        return [self.notify] if self.notify else []
