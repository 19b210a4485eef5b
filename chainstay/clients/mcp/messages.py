"""The one place where a server's bytes become JSON-RPC messages, however the server bends the format."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import from_json

from chainstay.clients.half_characters import without_half_characters
from chainstay.exact_json import quickly, tag_json, untagged

Json = dict[str, Any]

EDGE_BYTES = 200
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.S)
_CONTROL = re.compile(r"[\x00-\x1f]")
# Servers write a reply's id either before its result or after it.
_REPLY_ID = re.compile(
    rb'^\s*\{[^{]*"id"\s*:\s*"?(\d{1,18})[^{]*"(?:result|error)"'
    rb'|^\s*\{[^{]*"(?:result|error)".*"id"\s*:\s*"?(\d{1,18})[^{}]*\}\s*$',
    re.S,
)
_SPACE = re.compile(r"[\x00-\x20]*")
_JSON_MARK = re.compile(r'["{}\[\]]')
_REPLY_KEYS = {"jsonrpc", "id", "result", "error"}


class UnreadableError(Exception):
    """A reply was not JSON-RPC. The text says how, and never quotes the reply, which may hold a secret."""


class OversizeError(Exception):
    """A reply passed the limit on results."""


class RpcError(Exception):
    """The server's own answer of an error. `code` is None where it gave no number."""

    def __init__(self, error: Any) -> None:
        super().__init__()
        fields = error if isinstance(error, dict) else {"message": error}
        self.code = whole_number(fields.get("code"))
        named = fields.get("code") if self.code is None else None
        self.message = ": ".join(str(each) for each in (named, fields.get("message")) if each) or "it gave no message"
        self.data = fields.get("data")


class Unparsed(NamedTuple):
    """A large reply, which its caller parses when it has its turn."""

    data: bytes
    encoding: str
    id: int

    def outcome(self) -> Json | Exception:
        replies = (each for each in parse(self.data, self.encoding) if is_reply(each))
        ours = next((each for each in replies if whole_number(each.get("id")) == self.id), None)
        return UnreadableError("it has the id of another request") if ours is None else outcome(ours)


def parse(data: bytes, encoding: str = "utf-8") -> list[Json]:
    """The objects in `data`, which holds one, a batch or several in a row. `encoding` is for what is not UTF-8."""
    try:
        values = [quickly(_decode, data)]
    except ValueError:
        try:
            values = [_decode(text) for text in _apart(_mended(data, encoding))]
        except ValueError as error:
            raise UnreadableError(f"its JSON is broken ({error})") from None
    found = [each for value in values for each in (value if isinstance(value, list) else [value])]
    return [each for each in found if isinstance(each, dict)]


def is_reply(message: Json) -> bool:
    """Without `jsonrpc`, only the bare shape counts, since a server's JSON logs may have an `id` and a `result` too."""
    has_outcome = "result" in message or message.get("error") is not None
    return has_outcome and ("jsonrpc" in message or message.keys() <= _REPLY_KEYS)


def outcome(reply: Json) -> Json | Exception:
    """Some servers write both members, and leave the unused one empty."""
    result = reply.get("result")
    if reply.get("error") or "result" not in reply:
        return RpcError(reply["error"])
    if result is None or isinstance(result, dict):
        return result or {}
    return UnreadableError("its `result` is not an object")


def reply_id(data: bytes) -> int | None:
    """The id of a reply that cannot be parsed, from its two ends."""
    found = _REPLY_ID.match(edges(data))
    return int(found[1] or found[2]) if found else None


def edges(data: bytes) -> bytes:
    return data[:EDGE_BYTES] + data[max(EDGE_BYTES, len(data) - EDGE_BYTES) :]


def at(value: Any, *path: str) -> Any:
    """None where a server has left out any part of the path, or put something else than an object there."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def whole_number(value: Any) -> int | None:
    """Ids and error codes also come as "7" and as 7.0."""
    if type(value) is int:
        return value
    with suppress(ValueError):
        return int(str(value).removesuffix(".0"))
    return None


def _decode(text: bytes | str) -> Any:
    content = text.encode() if isinstance(text, str) else text
    exact = tag_json(content) if b'"structuredContent"' in content else content
    return from_json(content) if exact == content else untagged(from_json(exact))


def _mended(data: bytes, encoding: str) -> str:
    """Without a byte-order mark, with raw line breaks in strings escaped, and with U+FFFD for half a character."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode(encoding, errors="replace").removeprefix("\ufeff")
    if not text.lstrip().startswith(("{", "[")):
        return text
    text = without_half_characters(text.strip())
    return _STRING.sub(_escaped, text) if _CONTROL.search(text) else text


def _apart(text: str) -> Iterator[str]:
    """Each of the messages that follow one another. Words after the last are left out, unless they could be JSON."""
    start = 0
    while start == 0 or _JSON_MARK.search(text, start):
        try:
            end = json.JSONDecoder().raw_decode(text, start)[1]
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        yield text[start:end]
        start = space.end() if (space := _SPACE.match(text, end)) else end


def _escaped(string: re.Match[str]) -> str:
    return _CONTROL.sub(lambda control: json.dumps(control[0])[1:-1], string[0])
