"""Webhooks and callbacks. Their senders are other people's programs, so every answer is JSON and tells little."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import Receive, Scope, Send
from temporalio.service import RPCError

from chainstay import limits
from chainstay.clients.request_bodies import JSON, read_body, read_form
from chainstay.engine import callbacks
from chainstay.errors import ChainstayError
from chainstay.flow.model import Flow
from chainstay.json_values import dumps
from chainstay.runs import webhooks
from chainstay.runs.events import RunEndedError, UnknownCallbackError, find_callback
from chainstay.runs.hosts import is_hosted
from chainstay.runs.signatures import UnverifiedError
from chainstay.runs.webhook_results import await_result
from chainstay.storage.blobs import STORE_ERRORS
from chainstay.web.bodies import limited
from chainstay.web.console import Console, console_of

log = logging.getLogger(__name__)
PATIENCE = 8.0
"""How long Temporal and the store have to take a delivery. GitHub hangs up after ten seconds."""
_UPLOAD_SECONDS = 60.0
_AWAY = (RPCError, TimeoutError, *STORE_ERRORS)
_STATUSES = {UnverifiedError: 401, webhooks.NoWebhookError: 404, UnknownCallbackError: 404, RunEndedError: 410}
_OWNERS_CODES = ("invalid_flow", "storage", "auth")
_HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="webhook"'},  # Some senders give an address's password only when asked.
    405: {"Allow": "POST"},
    503: {"Retry-After": "5"},
}


def routes() -> list[BaseRoute]:
    return [
        Route(webhooks.PATH + "{flow:path}", _Endpoint(_webhook)),
        Route(callbacks.PATH + "{rest:path}", _Endpoint(_callback)),
    ]


async def _webhook(request: Request) -> Response:
    console = console_of(request)
    flow = await webhooks.find_webhook(console.runs.runtime, request.path_params["flow"])
    content, query = await _content(request, limits.WEBHOOK_BYTES), _query(request)
    waits = query.get("wait") == "true" and query.pop("wait")
    # Starlette reads headers as Latin-1, and senders write UTF-8.
    headers = webhooks.Headers((name.decode(), value.decode(errors="replace")) for name, value in request.headers.raw)
    async with asyncio.timeout(PATIENCE):
        delivery = webhooks.Delivery(content, headers, query)
        receipt = await webhooks.deliver(console.runs, flow, delivery, task_queue=console.task_queue)
    if receipt.run is None:
        return _answer(200, {"id": None} if receipt.challenge is None else {"challenge": receipt.challenge})
    if waits and (result := await _result(console, flow, receipt)):
        record, has_ended = result
        return _answer(200 if has_ended else 202, record, repeated=receipt.repeated)
    return _answer(202, {"id": receipt.run}, repeated=receipt.repeated)


async def _result(console: Console, flow: Flow, receipt: webhooks.Receipt) -> tuple[bytes, bool] | None:
    """None if it cannot be had. The run is accepted by now, and an error would have it sent again."""
    result = asyncio.create_task(await_result(console.runs, flow, receipt))
    stopping = asyncio.create_task(console.stopping.wait())
    try:
        await asyncio.wait([result, stopping], return_when=asyncio.FIRST_COMPLETED)
        return result.result() if result.done() else None
    except (ChainstayError, *_AWAY):
        return None
    finally:
        result.cancel()
        stopping.cancel()


async def _callback(request: Request) -> Response:
    console = console_of(request)
    token, _, event = request.path_params["rest"].partition("/")
    async with asyncio.timeout(PATIENCE):
        callback = await find_callback(console.runs, token)
    if not event:
        raise HTTPException(400, "The address names no event. Follow it with /EVENT.")
    content = await _content(request, limits.EVENT_BYTES)
    value = await asyncio.to_thread(read_body, content, request.headers.get("content-type", ""))
    view = callback.outermost
    needs_worker = console.resumer and is_hosted(view) and not view.ended
    async with asyncio.timeout(PATIENCE), console.changing(view.record.id) if needs_worker else nullcontext():
        is_new = await callback.deliver(event, value)
    return _answer(202, {"event": event}, repeated=not is_new)


async def _content(request: Request, limit: int) -> bytes:
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            return await limited(request, limit).body()
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The body did not arrive within {_UPLOAD_SECONDS:g} s.") from None


def _query(request: Request) -> dict[str, Any]:
    try:
        return read_form(request.scope["query_string"].decode())
    except ValueError:
        raise HTTPException(400, "The address's query is not UTF-8 text, or has too many fields.") from None


class _Endpoint:
    """Takes every method, or the console's sign-in page would answer the others."""

    def __init__(self, handle: Callable[[Request], Awaitable[Response]]) -> None:
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if request.method != "POST":
                raise HTTPException(405, "Send a POST.")
            response = await self._handle(request)
        except (HTTPException, ChainstayError, *_AWAY) as error:
            status, message = _refusal(error, request.path_params.get("flow"))
            response = _answer(status, {"error": console_of(request).runs.runtime.secrets.redact(message)})
        await response(scope, receive, send)


def _refusal(error: Exception, flow: str | None) -> tuple[int, str]:
    """A cause that is not the sender's goes only to the log, since it may name our files and servers."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, ChainstayError) and (type(error) in _STATUSES or error.code not in _OWNERS_CODES):
        return _STATUSES.get(type(error), 413 if error.code == "too_large" else 400), error.message
    cause = str(error) or "Temporal or the blob store did not answer."
    log.warning("%s was refused with 503. %s", "A callback" if flow is None else f"A webhook for {flow!r}", cause)
    return 503, "This cannot be taken now, and the server's log says why. Send it again later."


def _answer(status: int, body: Any, *, repeated: bool = False) -> Response:
    headers = {"Idempotent-Replayed": "true"} if repeated else _HEADERS.get(status)
    return Response(body if isinstance(body, bytes) else dumps(body), status, headers, JSON)
