"""How each kind of sender proves that a webhook is its own, and tells one delivery from another."""

import hmac
import re
import time
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from chainstay.errors import ChainstayError
from chainstay.json_values import as_text, digest, lookup

TOLERANCE = 300
"""How many seconds a signed time may be from ours."""

Headers = Mapping[str, str]
"""By lower-case name."""


class UnverifiedError(ChainstayError):
    """The request does not prove that it is the sender's."""

    def __init__(self, message: str) -> None:
        super().__init__("auth", message)


def verify(scheme: str, secret: str, headers: Headers, content: bytes) -> None:
    """Raises `UnverifiedError`, or `invalid_flow` if the secret is one with which anybody could sign."""
    if scheme != "none":
        _SCHEMES[scheme](_key(scheme, secret), headers, content)


def delivery_id(scheme: str, headers: Headers, content: bytes, body: Any) -> str | None:
    """The same for every delivery of one event. Under a signature, it comes only from what was signed."""
    if scheme in ("token", "none"):
        return headers.get("idempotency-key", "").strip('" ') or None
    if scheme == "standard":
        return _standard_header(headers, "id") or None
    given = lookup(body, {"stripe": "id", "slack": "event_id"}.get(scheme))
    return as_text(given) if given and isinstance(given, str | int) else digest(content)


def _key(scheme: str, secret: str) -> bytes:
    key = secret.encode(errors="surrogateescape")
    if scheme == "standard":
        encoded = key.removeprefix(b"whsec_")
        try:
            key = b64decode(encoded + b"=" * (-len(encoded) % 4), validate=True)
        except ValueError:
            raise ChainstayError("invalid_flow", "The webhook's `secret` is not `whsec_` and then base64.") from None
    if not key or secret == "whsec_":
        raise ChainstayError("invalid_flow", "The webhook's `secret` is empty where the worker runs.")
    return key


def _github(key: bytes, headers: Headers, content: bytes) -> None:
    _match([_required(headers, "X-Hub-Signature-256")], f"sha256={_mac(key, '', content).hex()}")


def _stripe(key: bytes, headers: Headers, content: bytes) -> None:
    parts = [part.strip().partition("=") for part in _required(headers, "Stripe-Signature").split(",")]
    when = next((value for name, _, value in parts if name == "t"), "")
    _match((value for name, _, value in parts if name == "v1"), _mac(key, f"{when}.", content).hex())
    _check_time(when)


def _slack(key: bytes, headers: Headers, content: bytes) -> None:
    given, when = _required(headers, "X-Slack-Signature"), _required(headers, "X-Slack-Request-Timestamp")
    _match([given], f"v0={_mac(key, f'v0:{when}:', content).hex()}")
    _check_time(when)


def _standard(key: bytes, headers: Headers, content: bytes) -> None:
    given, name, when = (
        _standard_header(headers, part) or _required(headers, f"webhook-{part}")
        for part in ("signature", "id", "timestamp")
    )
    _match(given.split(), f"v1,{b64encode(_mac(key, f'{name}.{when}.', content)).decode()}")
    _check_time(when)


def _token(key: bytes, headers: Headers, _: bytes) -> None:
    kind, _space, given = _required(headers, "Authorization").partition(" ")
    token = _sent(given.strip()) if kind.lower() == "bearer" else b""
    if kind.lower() == "basic":  # For a sender that takes only an address, as https://user:TOKEN@host/.
        with suppress(ValueError):
            token = b64decode(given).partition(b":")[2]
    if not hmac.compare_digest(digest(token), digest(key)):  # As digests, so that the time does not tell its length.
        raise UnverifiedError("The token is wrong. Send it as `Authorization: Bearer TOKEN`.")


_SCHEMES: dict[str, Callable[[bytes, Headers, bytes], None]] = {
    "github": _github,
    "stripe": _stripe,
    "slack": _slack,
    "standard": _standard,
    "token": _token,
}


def _standard_header(headers: Headers, part: str) -> str:
    return headers.get(f"webhook-{part}") or headers.get(f"svix-{part}", "")


def _required(headers: Headers, name: str) -> str:
    if not (value := headers.get(name.lower())):
        raise UnverifiedError(f"The header {name} is missing.")
    return value


def _sent(text: str) -> bytes:
    return text.encode(errors="replace")


def _mac(key: bytes, head: str, content: bytes) -> bytes:
    return hmac.digest(key, _sent(head) + content, "sha256")


def _match(given: Iterable[str], expected: str) -> None:
    """There are several while the sender changes its secret."""
    if not any(hmac.compare_digest(_sent(each), expected.encode()) for each in given):
        raise UnverifiedError("The signature is wrong. Check the secret, and that no proxy changes the body.")


def _check_time(when: str) -> None:
    if not re.fullmatch("[0-9]{1,12}", when) or abs(time.time() - int(when)) > TOLERANCE:
        raise UnverifiedError(f"The signed time is not within {TOLERANCE} s of this server's clock.")
