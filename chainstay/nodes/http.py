from typing import Any, Literal

from chainstay.flow.fields import Text
from chainstay.flow.step import CallStep
from chainstay.secrets.finding import server_of

READ_METHODS = ("GET", "HEAD", "OPTIONS")


class Http(CallStep):
    """Makes an HTTP request, for 30 s unless `timeout` says otherwise. Output: `status`, `headers` and `body`."""

    activity = "chainstay.http"
    faked = True
    default_timeout = 30
    outputs = ("status", "headers", "body")

    type: Literal["http"] = "http"
    method: str = "GET"
    """GET, HEAD, OPTIONS, PUT and DELETE may be sent again after a doubt; no other is."""
    url: str
    """Data placed in it is escaped."""
    headers: dict[str, Text] = {}
    """A header whose template gives null is left out."""
    body: Any = None
    """Text and bytes are sent as they are, and anything else as JSON, or as the form that `Content-Type` names."""
    binary: bool = False
    """Give the answer's body as bytes even if it is text or JSON, to pass a file on exactly."""
    save_to: str | None = None
    """A file for the answer's bytes, in the worker's data folder. The output's `body` is then its `path` and `size`."""
    accept_errors: bool = False
    """Give a 4xx or 5xx answer as output instead of failing."""
    system: Text | None = None
    """What the server stands for, such as `production`. `once` keys belong to it; by default, to the URL's host."""

    def may_write(self) -> bool:
        return self.method.upper() not in READ_METHODS

    def target(self) -> str:
        return f"{self.method.upper()} {server_of({'url': self.url}, ('url',))}"

    def value(self, output: Any) -> Any:
        return output["body"]

    def with_value(self, output: Any, value: Any) -> Any:
        return {**output, "body": value}
