from typing import Literal

from chainstay.nodes.said import Said


class Log(Said):
    """Shows a message to whoever watches the run, and in the worker's log. Output: `message`."""

    activity = "log"

    type: Literal["log"] = "log"
