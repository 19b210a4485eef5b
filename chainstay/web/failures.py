"""Turns what went wrong into a page that says so."""

from collections.abc import Callable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from temporalio.service import RPCError, RPCStatusCode

from chainstay.errors import ChainstayError
from chainstay.runs.handle import NoRunError
from chainstay.storage.blobs import STORE_ERRORS
from chainstay.web.console import console_of
from chainstay.web.responses import page, wants_json

_TITLES = {
    400: "That did not work",
    403: "That is not allowed",
    404: "There is nothing here",
    409: "Nothing changed",
    410: "This link has expired",
    413: "That is too large",
    500: "Something went wrong",
    503: "The console cannot get at the runs",
}


def failure(request: Request, status: int, message: str, cells: Any = None) -> Response:
    message = console_of(request).runs.runtime.secrets.redact(message)
    if wants_json(request):
        return JSONResponse({"error": message, "cells": cells}, status)
    return page(request, "failure", status, title=_TITLES.get(status, _TITLES[400]), message=message)


async def _refused(request: Request, error: HTTPException) -> Response:
    plain = error.detail == "Not Found"
    return failure(request, error.status_code, "Check the address." if plain else error.detail)


async def _expected(request: Request, error: ChainstayError) -> Response:
    status = 404 if isinstance(error, NoRunError) else 503 if error.code == "storage" else 400
    return failure(request, status, error.message, (error.details or {}).get("cells"))


async def _unreachable(request: Request, error: Exception) -> Response:
    if isinstance(error, RPCError) and error.status == RPCStatusCode.INVALID_ARGUMENT:
        return failure(request, 400, "Temporal cannot use what was asked for. Check the address.")
    cause = f"Temporal refused or did not answer: {error.message}" if isinstance(error, RPCError) else str(error)
    # Whoever has only a link is not told where the store or the server is.
    return failure(request, 503, f"{cause if hasattr(request.state, 'user') else ''} Try again in a moment.".strip())


async def _unexpected(request: Request, _: Exception) -> Response:
    return failure(request, 500, "The console met a fault of its own. Its log has the details.")


HANDLERS: dict[Any, Callable[..., Any]] = {
    HTTPException: _refused,
    ChainstayError: _expected,
    **dict.fromkeys((RPCError, *STORE_ERRORS), _unreachable),
    Exception: _unexpected,
}
