"""Reads what a request sends, within the stated limits."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message

from chainstay import limits
from chainstay.errors import ChainstayError

_MOST_FIELDS = 20_000
_LONGEST_NAME = 100


def limited(request: Request, limit: int) -> Request:
    """The same request, whose body raises once it is longer than `limit`. One that says so is not read at all."""
    refusal = HTTPException(413, f"What was sent is larger than the limit of {limit // limits.MB} MB.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise refusal
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        if (received := received + len(message.get("body", b""))) > limit:
            raise refusal
        return message

    return Request(request.scope, receive)


@asynccontextmanager
async def read_form(request: Request, *, upload: bool = False) -> AsyncIterator[FormData]:
    body = limited(request, limits.UPLOAD_BYTES if upload else limits.FORM_BYTES)
    async with body.form(max_files=int(upload), max_fields=_MOST_FIELDS, max_part_size=limits.FORM_BYTES) as form:
        yield form


def text(given: Mapping[str, Any], name: str) -> str:
    """A field of a form or of a query. A browser sends each line break as two characters."""
    value = given.get(name, "")
    return value.replace("\r\n", "\n") if isinstance(value, str) else ""


def number(given: Mapping[str, Any], name: str, default: int) -> int:
    written = text(given, name).strip().replace(",", "") or str(default)
    if not (written.isascii() and written.isdecimal() and len(written) < 13):
        raise ChainstayError("invalid_input", f"`{name}` takes a whole number, not {written[:40]!r}.")
    return int(written)


def person(name: str) -> str:
    """A name as the audit keeps it."""
    return " ".join(name.split())[:_LONGEST_NAME]
