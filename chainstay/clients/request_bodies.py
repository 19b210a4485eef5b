"""The body of a request that someone has sent us, as a value."""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import parse_qsl

from python_multipart.multipart import Field, File, FormParser, parse_options_header

from chainstay import exact_json, limits
from chainstay.binary import from_bytes
from chainstay.clients.half_characters import without_half_characters
from chainstay.errors import ChainstayError

JSON = "application/json"
FORM = "application/x-www-form-urlencoded"
_MULTIPART = "multipart/form-data"
_STARTS_AS_JSON = re.compile(rb"(?:\xef\xbb\xbf)?\s*[{\[]")


def media_type(content_type: str) -> str:
    return parse_options_header(content_type)[0].decode("latin-1").lower()


def read_body(content: bytes, content_type: str) -> Any:
    """JSON, a form as an object, or else text. An empty body is None.

    curl calls everything a form, so an object or a list is JSON whatever its type, and a form needs a `=`.
    """
    kind, options = media_type(content_type), parse_options_header(content_type)[1]
    charset = options.get(b"charset", b"utf-8").decode("latin-1")
    if not content.strip():
        return None
    try:
        if kind == _MULTIPART:
            return _grouped(_parts(content, options.get(b"boundary"), charset))
        text = content.decode(charset).removeprefix("\ufeff")
        text.encode()  # A few character sets can spell half a character.
        if kind.endswith(("/json", "+json")) or (kind == FORM and _STARTS_AS_JSON.match(content)):
            return read_json(text)
        if kind == FORM and "=" in text:
            return read_form(text.strip(), charset)
    except LookupError:
        raise _refusal(f"names the unknown character set {charset[:40]!r}") from None
    except UnicodeError:
        raise _refusal(f"is not {charset} text. Send it uncompressed, and name its `charset`") from None
    except ValueError as error:
        raise _refusal(f"is not a valid form: {error}") from None
    try:
        return read_json(text) if _STARTS_AS_JSON.match(content) else text
    except ChainstayError:
        return text  # Such as `[urgent] the disk is full`.


def read_json(text: str) -> Any:
    too_deep = f"is nested deeper than the limit of {limits.NESTING} levels"
    try:
        value = exact_json.decode(without_half_characters(text.strip()))
    except ValueError as error:
        raise _refusal(f"is not valid JSON: {str(error).partition('; use sys.')[0]}") from None
    except RecursionError:
        raise _refusal(too_deep) from None
    level = [value]
    for _ in range(limits.NESTING):
        inside = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
    if level:
        raise _refusal(too_deep)
    return value


def read_form(text: str, charset: str = "utf-8") -> dict[str, Any]:
    """Also for a URL's query. Raises ValueError."""
    most = limits.WEBHOOK_FIELDS
    return _grouped(parse_qsl(text, keep_blank_values=True, encoding=charset, errors="strict", max_num_fields=most))


def _grouped(fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A name that is repeated gives a list."""
    found: dict[str, list[Any]] = {}
    for name, value in fields:
        found.setdefault(name, []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in found.items()}


def _parts(content: bytes, boundary: bytes | None, charset: str) -> Iterator[tuple[str, Any]]:
    parts: list[Field | File] = []
    ended: list[bool] = []

    def take(part: Field | File) -> None:
        parts.append(part)
        if len(parts) > limits.WEBHOOK_FIELDS:
            raise ValueError(f"it has more than the limit of {limits.WEBHOOK_FIELDS:,} fields")

    in_memory = {"MAX_MEMORY_FILE_SIZE": float("inf")}  # A temporary file would lie outside our encryption.
    FormParser(_MULTIPART, take, take, lambda: ended.append(True), boundary, config=in_memory).write(content)
    if not ended:
        raise ValueError("it ends before its last boundary")
    for part in parts:
        name = (part.field_name or b"").decode(charset)
        if isinstance(part, Field):
            yield name, (part.value or b"").decode(charset)
        elif part.file_name or part.size:
            part.file_object.seek(0)
            file_name = re.split(r"[/\\]", (part.file_name or b"").decode(charset))[-1]
            yield name, from_bytes(part.file_object.read(), part.content_type or "application/octet-stream", file_name)
        else:  # A browser's file field with no file chosen.
            yield name, None


def _refusal(cause: str) -> ChainstayError:
    return ChainstayError("invalid_input", f"The body {cause.rstrip('.')}.")
