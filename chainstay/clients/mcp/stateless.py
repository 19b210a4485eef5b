"""Makes a request of the stateless protocol over HTTP.

It is one POST, whose own response holds all that the server has to say. So it needs none of the SDK's queues and
tasks, and mostly nothing of httpx2. Each of those would cost as much as all the rest of a call.
"""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from typing import Any, cast

import httpx2
from mcp.shared.exceptions import ConnectionClosedError
from mcp_types import CONNECTION_CLOSED
from multidict import CIMultiDict
from pydantic_core import from_json, to_json

from chainstay import limits
from chainstay.clients.mcp.delivery import Delivery
from chainstay.clients.mcp.failures import WireError
from chainstay.clients.mcp.framing import Events
from chainstay.clients.mcp.messages import Json, at
from chainstay.clients.mcp.remote import EVENT_STREAM, EventStream, Remote, read_whole
from chainstay.clients.mcp.sdk_internals import MESSAGE_KIND_EXTENSION, stream_within_origin
from chainstay.clients.mcp.wire import ANSWERED, Body

OnMessage = Callable[[Json], None]
Post = Callable[[Delivery, str, Json, Mapping[str, str]], Awaitable[None]]
_JSON = "application/json"
_HEADERS = {"accept": f"{_JSON}, {EVENT_STREAM}", "content-type": _JSON}
_closing: set[asyncio.Task[None]] = set()


class Stateless:
    """Posts the requests of one connection."""

    def __init__(self, remote: Remote, on_message: OnMessage) -> None:
        self._remote = remote
        self._on_message = on_message
        self._target = remote.wire.target(httpx2.URL(remote.url), remote.timeout.as_dict())
        self._headers = CIMultiDict((name.decode(), value.decode()) for name, value in remote.headers.raw)
        self._headers.update(_HEADERS)

    async def post(self, delivery: Delivery, method: str, params: Json, headers: Mapping[str, str]) -> None:
        """Returns once the delivery has its reply."""
        if delivery.on_progress:
            params = params | {"_meta": params["_meta"] | {"progressToken": delivery.id}}
        message = {"jsonrpc": "2.0", "id": delivery.id, "method": method, "params": params}
        content, extensions = to_json(message, inf_nan_mode="null"), {MESSAGE_KIND_EXTENSION: "request"}
        if self._remote.is_plain:
            if (unusual := await self._post_plainly(delivery, content, headers)) is None:
                return
            extensions[ANSWERED] = unusual
        stack, remote = AsyncExitStack(), self._remote
        request: Any = {"content": content, "headers": {**_HEADERS, **headers}, "extensions": extensions}
        response = await stack.enter_async_context(stream_within_origin(remote, "POST", remote.url, **request))
        await self._follow(cast(httpx2.AsyncByteStream, response.stream), stack.aclose, delivery)

    async def _post_plainly(self, delivery: Delivery, content: bytes, headers: Mapping[str, str]) -> Any:
        """Gives the response, for `Remote` to judge, unless it is a plain success."""
        sent, replies = self._headers.copy(), self._remote.replies
        sent.update(headers)
        try:
            response = await self._remote.wire.request("POST", self._target, sent, content, delivery)
            body: httpx2.AsyncByteStream = Body(response, delivery)
            got = delivery.reply_headers = response.headers
            is_plain = response.status == 200 and "content-encoding" not in got and "set-cookie" not in got
            kind = is_plain and got.get("content-type", "").lower().removesuffix("; charset=utf-8")
            if kind == _JSON:
                whole = await read_whole(body, body.aclose, limits.RESULT_BYTES)
                if replies.take_whole(whole, delivery):
                    return None
                body = httpx2.ByteStream(whole)
        except Exception as error:
            raise WireError(error) from None
        if kind == EVENT_STREAM:
            events = EventStream(body, body.aclose, Events(replies, delivery), None)
            return await self._follow(events, events.aclose, delivery)
        return httpx2.Response(response.status, headers=response.raw_headers, stream=body)

    async def _follow(
        self, stream: AsyncIterable[bytes], close: Callable[[], Awaitable[None]], delivery: Delivery
    ) -> None:
        try:
            await _listen(stream, delivery, self._on_message)
        except BaseException:
            delivery.abandon()  # Closing the response is this protocol's way to cancel.
            await close()
            raise
        # Only a stream that is read to its end leaves its socket for the next call, which need not wait for that.
        _closing.add(task := asyncio.ensure_future(close()))
        task.add_done_callback(_closing.discard)


async def _listen(stream: AsyncIterable[bytes], delivery: Delivery, on_message: OnMessage) -> None:
    """`Remote` has given the reply to its delivery, and passes the other messages on as events of one line."""
    try:
        async for events in stream:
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
