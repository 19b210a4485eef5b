"""Makes a request of the stateless protocol over HTTP.

It is one POST, whose own response holds all that the server has to say. So it needs none of the SDK's queues and
tasks, which would cost more than all the rest of a call.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack

import httpx2
from mcp.shared.exceptions import ConnectionClosedError
from mcp_types import CONNECTION_CLOSED
from pydantic_core import from_json, to_json

from chainstay.clients.mcp.delivery import Delivery
from chainstay.clients.mcp.messages import Json, at
from chainstay.clients.mcp.remote import DIRECT, Remote
from chainstay.clients.mcp.sdk_internals import MESSAGE_KIND_EXTENSION, stream_within_origin

OnMessage = Callable[[Json], None]
Post = Callable[[Delivery, str, Json, Mapping[str, str]], Awaitable[None]]
_HEADERS = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
_closing: set[asyncio.Task[None]] = set()


async def post(
    remote: Remote, on_message: OnMessage, delivery: Delivery, method: str, params: Json, headers: Mapping[str, str]
) -> None:
    """Returns once the delivery has its reply."""
    if delivery.on_progress:
        params = params | {"_meta": params["_meta"] | {"progressToken": delivery.id}}
    content = to_json({"jsonrpc": "2.0", "id": delivery.id, "method": method, "params": params}, inf_nan_mode="null")
    request = {
        "content": content,
        "headers": {**_HEADERS, **headers},
        "extensions": {MESSAGE_KIND_EXTENSION: "request", DIRECT: True},
    }
    async with AsyncExitStack() as stack:
        response = await stack.enter_async_context(stream_within_origin(remote, "POST", remote.url, **request))
        try:
            await _listen(response, delivery, on_message)
        except BaseException:
            delivery.abandon()  # Closing the response is this protocol's way to cancel.
            raise
        if not response.is_closed:  # Only a stream that is read to its end leaves its socket for the next call.
            _closing.add(task := asyncio.create_task(stack.pop_all().aclose()))
            task.add_done_callback(_closing.discard)


async def _listen(response: httpx2.Response, delivery: Delivery, on_message: OnMessage) -> None:
    """`Remote` has given the reply to its delivery, and passes the other messages on as events of one line."""
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    try:
        async for events in response.stream:
            for line in events.splitlines():
                if line.startswith(b'data: {"jsonrpc":"2.0","method"'):
                    await _hear(from_json(line.removeprefix(b"data: ")), delivery, on_message)
            if delivery.reply is not None:
                return
    except httpx2.TransportError:
        pass
    raise ConnectionClosedError(CONNECTION_CLOSED, "The response ended without a reply")


async def _hear(message: Json, delivery: Delivery, on_message: OnMessage) -> None:
    done, total, said = (at(message, "params", name) for name in ("progress", "total", "message"))
    if message["method"] != "notifications/progress":
        on_message(message)
    elif isinstance(done, int | float):
        await delivery.report(done, total if isinstance(total, int | float) else None, said and str(said))
