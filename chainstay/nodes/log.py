from typing import Literal

from chainstay.nodes.base.message_step import MessageStep


class Log(MessageStep):
    """Shows a message to whoever watches the run, and in the worker's log. Output: `message`."""

    activity = "chainstay.log"
    outputs = ("message",)

    type: Literal["log"] = "log"
