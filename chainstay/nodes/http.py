from typing import Any, Literal

from chainstay.flow.fields import Text
from chainstay.flow.step import CallStep


class Http(CallStep):
    """Makes an HTTP request, for 30 s unless `timeout` says otherwise. Output: `status`, `headers` and `body`."""

    activity = "http"
    outputs = ("status", "headers", "body")

    type: Literal["http"] = "http"
    method: str = "GET"
    """GET, HEAD, OPTIONS, PUT and DELETE may be sent again after a doubt; no other is."""
    url: str
    """Data placed in it is escaped."""
    headers: dict[str, Text] = {}
    """A header whose template gives null is left out."""
    body: Any = None
    """Text is sent as it is, and anything else as JSON."""
    accept_errors: bool = False
    """Give a 4xx or 5xx answer as output instead of failing."""

    def value(self, output: Any) -> Any:
        return output["body"]

    def with_value(self, output: Any, value: Any) -> Any:
        return {**output, "body": value}
