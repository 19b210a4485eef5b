from typing import Any, Literal

from pydantic import Field

from chainstay import limits
from chainstay.flow.step import CallStep


class Script(CallStep):
    """Runs JavaScript with no I/O, for 10 s unless `timeout` says otherwise. Output: `result`."""

    activity = "chainstay.script"
    effect = "none"
    default_timeout = limits.SCRIPT_SECONDS
    outputs = ("result",)
    verbatim = ("javascript",)

    type: Literal["script"] = "script"
    javascript: str
    """A function body. It is never a template."""
    variables: dict[str, Any] = Field(default={}, alias="with")
    """Its variables. With `for_each`, `row` is one too."""
