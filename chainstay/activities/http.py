"""Makes an HTTP request."""

from typing import Any

from temporalio import activity

from chainstay.connections.resolve import render_address, render_headers
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.errors import ChainstayError
from chainstay.json_values import dumps, loads
from chainstay.nodes.http import READ_METHODS, Http
from chainstay.protocol.batch import Batch, BatchResult
from chainstay.templates.render import Scope, render, render_text

_IDEMPOTENT = ("PUT", "DELETE")


@activity.defn(name=Http.activity)
@translates_errors
async def http(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: Http, context: CallContext) -> Call:
    from chainstay.clients.http import Http as HttpClient  # Its library is slow to import, and most flows need none.

    method, url, headers, body = await context.compute(_render, step)
    client = context.client(HttpClient)
    return Call(
        lambda: client.request(method, url, headers, body, accept_errors=step.accept_errors),
        # Headers are left out of the record, since a token that an earlier step fetched is no known secret.
        {"connection": "http", "tool": method, "arguments": {"url": url, "body": body}},
        write=method not in READ_METHODS,
        repeatable=method in _IDEMPOTENT,
        timeout=Http.default_timeout,
        may_hide_errors=not step.accept_errors,
        unrecorded=headers,
    )


def _render(step: Http, scope: Scope) -> tuple[str, str, dict[str, str], Any]:
    method = render_text(step.method, scope).upper()
    if not (method.isascii() and method.isalpha()):
        raise ChainstayError("invalid_arguments", f"{method!r} is not an HTTP method.")
    url = render_address({"url": step.url, "headers": step.headers, "body": step.body}, scope)
    return method, url, render_headers(step.headers, scope), loads(dumps(render(step.body, scope)))
