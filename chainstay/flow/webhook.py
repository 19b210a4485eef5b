"""A flow's `webhook` section, and what its templates may read of a request."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from chainstay.flow.fields import Condition, Spec, Text
from chainstay.secrets.finding import is_secret_name
from chainstay.templates.render import uses_data

REQUEST_NAMES = ("body", "headers", "query")
SIGNED = ("github", "stripe", "slack", "standard")
STANDARD_IDS = ("webhook-id", "svix-id")
"""Svix, which many senders use, has its own names for the headers of Standard Webhooks."""


class Webhook(Spec):
    """Starts the flow on `POST /hooks/FLOW`. Its templates see `body`, `headers` and `query`."""

    verify: Literal["github", "stripe", "slack", "standard", "token", "none"]
    """How a sender proves itself. `none` lets anyone start the flow."""
    secret: Text | None = Field(default=None, repr=False)
    """The signing secret or the token, usually as `${NAME}`."""
    key: Text | None = None
    """Requests with the same key share one run. By default, the sender's id for the delivery."""
    when: Condition = True
    """A request for which this is false starts nothing."""
    input: Any = "{{ body }}"
    """The run's input."""

    @model_validator(mode="after")
    def _check_secret(self) -> Self:
        if self.verify == "none" and self.secret is not None:
            raise ValueError("`verify: none` checks no `secret`. Choose how it is checked, or remove it")
        if self.verify != "none" and not (self.secret or "").strip():
            raise ValueError(f"`verify: {self.verify}` needs a `secret`, such as ${{WEBHOOK_SECRET}}")
        if uses_data(self.secret or ""):
            raise ValueError("`secret` takes no `{{ }}`. Write it as ${NAME}")
        if self.key is not None and not uses_data(self.key):
            raise ValueError("this `key` would give every request the first one's run. Write it as `{{ body.id }}`")
        return self

    def templates(self) -> Iterator[tuple[str, Any]]:
        yield from (("key", self.key), ("when", self.when), ("input", self.input))

    def is_replayable(self, read: tuple[str, ...]) -> bool:
        """Whether someone who has copied a signed request can send it again with this part changed."""
        signed_id = self.verify == "standard" and read[0] == "headers" and "".join(read[1:]).lower() in STANDARD_IDS
        return self.verify in SIGNED and read[0] in ("headers", "query") and not signed_id


def is_credential_header(name: str) -> bool:
    """In a setting's name `webhook` suggests a secret address, but senders call their ordinary headers so."""
    name = name.lower()
    return name != "x-event-key" and (is_secret_name(name.replace("webhook", "")) or "session" in name)
