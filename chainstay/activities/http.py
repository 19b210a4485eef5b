"""Makes an HTTP request."""

import asyncio
from typing import Any

from temporalio import activity

from chainstay.binary import to_bytes
from chainstay.clients.data_files import data_path, save
from chainstay.connections.resolve import render_address, render_headers
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.errors import ChainstayError
from chainstay.json_values import dumps, loads
from chainstay.nodes.http import READ_METHODS, Http
from chainstay.protocol.batch import Batch, BatchResult
from chainstay.templates.render import Scope, render, render_text, uses_data

_IDEMPOTENT = ("PUT", "DELETE")


@activity.defn(name=Http.activity)
@translates_errors
async def http(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: Http, context: CallContext) -> Call:
    from chainstay.clients.http import Http as HttpClient  # Its library is slow to import, and most flows need none.

    method, url, headers, body = await context.compute(_render, step)
    client = context.client(HttpClient)
    path = None
    if step.save_to is not None:
        path = data_path(context.data_folder, await context.text(step.save_to), from_data=uses_data(step.save_to))
    saved = {"save_to": str(path)} if path else {}
    write = method not in READ_METHODS

    async def send() -> dict[str, Any]:
        binary = step.binary or path is not None
        output = await client.request(method, url, headers, body, accept_errors=step.accept_errors, binary=binary)
        if path is None or output["status"] >= 300:  # An error page must not replace the file.
            return output
        try:
            size = await asyncio.to_thread(save, path, to_bytes(output["body"]))
        except ChainstayError:
            if write:
                context.has_written()
            raise
        return output | {"body": {"path": str(path), "size": size}}

    return Call(
        send,
        # Headers are left out of the record, since a token that an earlier step fetched is no known secret.
        {"connection": "http", "tool": method, "arguments": {"url": url, "body": body} | saved},
        write=write,
        costly=path is not None,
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
