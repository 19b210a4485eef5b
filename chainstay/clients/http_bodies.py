"""A value as the body of an HTTP request, and a response's body as a value."""

import json
import re
from collections.abc import Iterator
from email.message import Message
from typing import Any
from urllib.parse import urlencode

import httpx2

from chainstay.binary import from_bytes, is_bytes, to_bytes, with_base64
from chainstay.clients.half_characters import without_half_characters
from chainstay.clients.headers import checked_header
from chainstay.exact_json import parsed_or_text, tagged, untag_json
from chainstay.json_values import as_text

_UNKNOWN = "application/octet-stream"
_NEVER_TEXT = re.compile(r"(?:image|audio|video|font)/(?!.*\+xml)|application/(?:pdf|zip|gzip|x-tar)$")


def encode_body(body: Any, content_type: str) -> tuple[bytes, str]:
    """The content, and its type. `content_type` is the author's, or empty."""
    kind = _media_type(content_type)
    if isinstance(body, str):
        charset = _header("content-type", content_type).get_content_charset("utf-8")
        return body.encode(charset), content_type or "text/plain; charset=utf-8"
    if is_bytes(body):
        return to_bytes(body), content_type or _type_of(body)
    if kind == "application/x-www-form-urlencoded":
        return urlencode([(name, as_text(with_base64(each))) for name, each in _fields(body)]).encode(), content_type
    if kind == "multipart/form-data":
        parts = [(name, _part(name, each)) for name, each in _fields(body)]
        form = httpx2.Request("POST", "/", files=parts)
        return form.read(), form.headers.get("content-type", content_type)
    text = json.dumps(tagged(with_base64(body)), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return untag_json(text.encode()), content_type or "application/json"


def decode_body(response: httpx2.Response, content: bytes, *, binary: bool) -> Any:
    """JSON, text, or else bytes. Nothing is replaced to make it text."""
    content_type = response.headers.get("content-type", "")
    kind = _media_type(content_type)
    text = None if binary or (content and _NEVER_TEXT.match(kind)) else _text(content, response.encoding or "utf-8")
    if text is None or (kind in ("", _UNKNOWN) and "\0" in text):
        name = _header("content-disposition", response.headers.get("content-disposition", "")).get_filename()
        return from_bytes(content, content_type or _UNKNOWN, re.split(r"[/\\]", name or response.url.path)[-1])
    # Plain text such as 12345 stays text; a list or an object is JSON whatever the server calls it.
    is_json = "json" in kind or text.lstrip().startswith(("{", "["))
    return (parsed_or_text(without_half_characters(text)) if is_json else text) if text else None


def _text(content: bytes, encoding: str) -> str | None:
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeError:
        return None


def _fields(body: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(body, dict):
        raise TypeError("a form's `body` must be an object")
    for name, value in body.items():
        yield from _flat(name, value)


def _flat(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A list repeats its name, as a browser's form does. An object's fields go in brackets."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            nested = isinstance(item, dict | list) and not is_bytes(item)
            yield from _flat(f"{name}[{index}]" if nested else name, item)
    elif isinstance(value, dict) and not is_bytes(value):
        for key, item in value.items():
            yield from _flat(f"{name}[{key}]", item)
    elif value is not None:
        yield name, value


def _part(name: str, value: Any) -> tuple[str | None, bytes, str | None]:
    if is_bytes(value):
        return as_text(value.get("name")) or name, to_bytes(value), _type_of(value)
    return None, as_text(value).encode(), None


def _type_of(value: dict[str, Any]) -> str:
    return checked_header("content-type", as_text(value.get("type")) or _UNKNOWN)


def _media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def _header(name: str, value: str) -> Message:
    message = Message()
    message[name] = value
    return message
