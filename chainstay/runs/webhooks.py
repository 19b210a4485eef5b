"""Turns a webhook's request into one run, however often it is delivered."""

import asyncio
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any

from chainstay.clients.request_bodies import FORM, JSON, media_type, read_body, read_json
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.flow.model import Flow
from chainstay.flow.webhook import SIGNED, Webhook, is_credential_header
from chainstay.json_values import as_text, digest, dumps, kind_of
from chainstay.protocol.messages import Options
from chainstay.runs import signatures
from chainstay.runs.control import Runs, new_run_id
from chainstay.runs.used_ids import UsedIdError
from chainstay.secrets.redaction import Redactor
from chainstay.templates.render import condition, render, render_text
from chainstay.templates.sandbox import ENVIRONMENT

PATH = "/hooks/"
_CREDENTIAL = re.compile(r"(?:Bearer|Basic) +\S|eyJ[\w-]+\.[\w-]+\.", re.IGNORECASE)
"""A proxy may pass a login on under any name."""


class NoWebhookError(ChainstayError):
    """Says the same of a flow that has no webhook as of one that does not exist."""

    def __init__(self) -> None:
        super().__init__("invalid_input", "No flow of this name has a webhook.")


class Headers(dict[str, str]):
    """Finds a name in any case. A header that is repeated has its values joined by commas."""

    def __init__(self, given: Iterable[tuple[str, str]] = ()) -> None:
        for name, value in given:
            self[name.lower()] = f"{self[name.lower()]}, {value}" if name in self else value

    def get(self, name: Any, default: Any = None) -> Any:
        return super().get(str(name).lower(), default)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(str(name).lower())


@dataclass
class Delivery:
    """One request."""

    content: bytes = field(repr=False)
    headers: Headers = field(repr=False)
    query: dict[str, Any]


@dataclass
class Receipt:
    """What came of a delivery."""

    run: str | None = None
    """None if the request asks for no run."""
    repeated: bool = False
    """An earlier delivery started the run."""
    input_digest: str = ""
    """Of the input that this delivery gives, which an earlier one's may not match."""
    challenge: str | None = None
    """What Slack wants echoed when it is given the address."""


async def find_webhook(runtime: Runtime, name: str) -> Flow:
    """Raises `NoWebhookError`, or `invalid_flow` while the flow's file is broken."""

    def find() -> Flow | None:
        try:
            return runtime.catalog.named(name)
        except ChainstayError:
            if runtime.catalog.has(name):
                raise
            return None

    if (flow := await asyncio.to_thread(find)) is None or flow.webhook is None:
        raise NoWebhookError
    return flow


async def deliver(
    runs: Runs, flow: Flow, delivery: Delivery, *, verify: bool = True, task_queue: str | None = None
) -> Receipt:
    """Returns once Temporal has the run. `invalid_flow` is the owner's to mend, and any other code the sender's."""
    reading = await asyncio.to_thread(_read, runs.runtime, flow, delivery, verify)
    if isinstance(reading, Receipt):
        return reading
    run_id, given, given_digest = reading
    try:
        handle = await runs.start(flow, given, id=run_id, task_queue=task_queue, options=Options(webhook=given_digest))
    except UsedIdError:  # A sender may change a body between attempts, and may send it after Temporal's retention.
        return Receipt(run_id, True, given_digest)
    return Receipt(handle.id, not handle.started, given_digest)


def _read(runtime: Runtime, flow: Flow, delivery: Delivery, verify: bool) -> Receipt | tuple[str, Any, str]:
    """The answer if no run is wanted, or else the run's id, its input and that input's digest."""
    webhook = flow.webhook
    assert webhook
    scope: dict[str, Any] = {ENVIRONMENT: runtime.secrets.variable}
    secret = render_text(webhook.secret, scope).strip() if verify else ""
    if verify:
        signatures.verify(webhook.verify, secret, delivery.headers, delivery.content)
    body = _body(webhook, delivery)
    if webhook.verify == "slack" and isinstance(body, dict):
        if body.get("type") == "url_verification":
            return Receipt(challenge=as_text(body.get("challenge")))
        body.pop("token", None)  # Slack's older credential, which it still sends.
    scope |= _request(body, delivery, secret)
    if not condition(webhook.when, scope):
        return Receipt()
    if webhook.key is None:
        source, key = "delivery", signatures.delivery_id(webhook.verify, delivery.headers, delivery.content, body)
    else:
        source, key = "key", _key(webhook.key, scope)
    given = render(webhook.input, scope)
    return _run_id(runtime, flow, source, key or token_hex(16)), given, digest(dumps(given))


def _body(webhook: Webhook, delivery: Delivery) -> Any:
    content_type = delivery.headers.get("content-type", "")
    if webhook.verify in SIGNED:  # No signature covers the header, so it must not give the same bytes another meaning.
        content_type = FORM if media_type(content_type) == FORM else JSON
    body = read_body(delivery.content, content_type)
    if webhook.verify in ("github", "slack") and content_type == FORM and _is_wrapped(body):
        body = read_json(body["payload"])
    if not isinstance(body, dict | list | None):
        raise ChainstayError("invalid_input", f"The body is {kind_of(body)}. Send a JSON object or list, or a form.")
    return {} if body is None else body


def _is_wrapped(body: Any) -> bool:
    return isinstance(body, dict) and list(body) == ["payload"] and isinstance(body["payload"], str)


def _request(body: Any, delivery: Delivery, secret: str) -> dict[str, Any]:
    """What templates see: no header that carries credentials, and not the secret where a sender has repeated it."""
    headers = Headers(
        (name, value)
        for name, value in delivery.headers.items()
        if not (is_credential_header(name) or _CREDENTIAL.match(value) or (secret and value == secret))
    )
    (redactor := Redactor()).keep(secret)
    query = {name: value for name, value in delivery.query.items() if not secret or value != secret}
    request = {"body": body, "headers": headers, "query": query}
    cleaned: dict[str, Any] = redactor.clean(request, dumps(request)) if secret else request
    return cleaned | {"headers": Headers(cleaned["headers"].items())}


def _key(template: str, scope: dict[str, Any]) -> str:
    key = render(template, scope)
    if isinstance(key, bool) or key in ([], {}) or not as_text(key).strip():
        message = f"The webhook's `key` is {dumps(key).decode()} for this request, which tells it from no other."
        raise ChainstayError("invalid_input", message)
    return as_text(key)


def _run_id(runtime: Runtime, flow: Flow, source: str, key: str) -> str:
    """With the task queue, so that staging and production can share a namespace and both hear of an event."""
    return f"{new_run_id(flow.name)[:-9]}-{digest(dumps([runtime.settings.task_queue, flow.name, source, key]))[:24]}"
