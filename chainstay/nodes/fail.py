from typing import Literal

from chainstay.nodes.base.message_step import MessageStep


class Fail(MessageStep):
    """Fails with the code `failed`."""

    activity = "chainstay.fail"

    type: Literal["fail"] = "fail"
