"""What the steps that only say something share."""

from typing import Any

from chainstay.flow.fields import Text
from chainstay.flow.step import Step


class MessageStep(Step):
    instant = True
    effect = "none"

    message: Text
    """What to say."""

    def value(self, output: Any) -> Any:
        return output
