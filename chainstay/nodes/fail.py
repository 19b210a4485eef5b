from typing import Literal

from chainstay.nodes.said import Said


class Fail(Said):
    """Fails with the code `failed`."""

    activity = "fail"

    type: Literal["fail"] = "fail"
