"""Bytes as a JSON value: `{"$bytes": BASE64}`, with the media `type` and the file's `name` where they are known."""

from base64 import b64decode, b64encode
from typing import Any

from chainstay.errors import ChainstayError

KEY = "$bytes"


def from_bytes(content: bytes, media_type: str, name: str) -> dict[str, str]:
    return {KEY: b64encode(content).decode(), "type": media_type, "name": name}


def is_bytes(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get(KEY), str) and value.keys() <= {KEY, "type", "name"}


def to_bytes(value: dict[str, str]) -> bytes:
    try:
        return b64decode("".join(value[KEY].split()), validate=True)
    except ValueError:
        raise ChainstayError("invalid_arguments", f"`{KEY}` does not hold base64.") from None


def with_base64(value: Any) -> Any:
    """The value with base64 text in the place of any bytes."""
    if isinstance(value, dict):
        return value[KEY] if is_bytes(value) else {key: with_base64(item) for key, item in value.items()}
    return [with_base64(item) for item in value] if isinstance(value, list) else value
