"""Hands each reply to the request that waits for it."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from chainstay.clients.mcp.delivery import Delivery
from chainstay.clients.mcp.messages import (
    EDGE_BYTES,
    Json,
    OversizeError,
    RpcError,
    Unparsed,
    UnreadableError,
    edges,
    is_reply,
    outcome,
    parse,
    reply_id,
    whole_number,
)
from chainstay.clients.memory import LARGE_BYTES


class Replies:
    """A reply goes straight to its delivery, and the SDK gets an empty one with the same id, which wakes the caller.

    The SDK would refuse replies that can be understood, and it gives its own failures the look of a server's errors.
    """

    def __init__(self, *, rejoined: bool = False) -> None:
        # A server routes replies by id, and may still owe one to an earlier connection of the session.
        self._ids = count(secrets.randbelow(2**30) + 2**29 if rejoined else 1)
        self._waiting: dict[int | None, Delivery] = {}

    @contextmanager
    def expecting(self, delivery: Delivery) -> Iterator[None]:
        delivery.id = next(self._ids)
        self._waiting[delivery.id] = delivery
        try:
            yield
        finally:
            del self._waiting[delivery.id]

    def read(self, data: bytes, owner: Delivery | None = None, encoding: str = "utf-8") -> list[Json]:
        """The messages that the SDK should see. `owner` is the request whose own HTTP response held `data`."""
        if put_off := self.put_off(data, owner, encoding):
            return put_off
        try:
            messages = parse(data, encoding)
        except UnreadableError as error:
            return self.unusable(data, error, owner)
        return [each for message in messages for each in self.route(message, owner)]

    def take_whole(self, data: bytes, owner: Delivery) -> bool:
        """Gives `owner` its reply if `data` is that and nothing else."""
        if self.put_off(data, owner, "utf-8"):
            return True
        try:
            messages = parse(data)
        except UnreadableError:
            return False
        return len(messages) == 1 and is_reply(messages[0]) and bool(self.route(messages[0], owner))

    def put_off(self, data: bytes, owner: Delivery | None, encoding: str) -> list[Json]:
        """Hands a large reply over unparsed, if its ends tell whose it is. Otherwise this gives nothing."""
        id = reply_id(data) if len(data) > LARGE_BYTES and b'"jsonrpc"' in edges(data) else None
        named = self._waiting.get(id)
        if id is None or named is None or named.holder is None or owner not in (None, named):
            return []
        return settle(named, Unparsed(data, encoding, id))

    def route(self, message: Json, owner: Delivery | None) -> list[Json]:
        if is_reply(message):
            named = self._waiting.get(whole_number(message.get("id")))
            if owner and named and named is not owner:
                return settle(owner, UnreadableError("it has the id of another request"))
            return settle(owner or named, outcome(message))
        if isinstance(message.get("method"), str) and "jsonrpc" in message:
            request = {"jsonrpc": "2.0", "method": message["method"]}
            if isinstance(message.get("id"), int | str):
                request["id"] = message["id"]
            if isinstance(message.get("params"), dict):
                request["params"] = message["params"]
            return [request]
        return []

    def unusable(self, data: bytes, reason: UnreadableError | OversizeError, owner: Delivery | None) -> list[Json]:
        """Fails the request that `data` was meant to answer. Anything else is a keep-alive, or stray logging."""
        start = data[:EDGE_BYTES].lstrip()
        if owner:
            is_answer = isinstance(reason, OversizeError) or (start.startswith(b"{") and b'"method"' not in start)
            return settle(owner, reason) if is_answer else []
        if (id := reply_id(data)) is not None:
            return settle(self._waiting.get(id), reason)
        if len(self._waiting) == 1 and start.startswith(b"{") and b'"result"' in start:
            return settle(next(iter(self._waiting.values())), reason)
        return []


def settle(delivery: Delivery | None, reply: Json | Unparsed | Exception) -> list[Json]:
    """Gives a request its outcome, and returns the empty reply that wakes its caller."""
    if delivery is None or delivery.reply is not None:
        return []
    delivery.reply = reply
    if isinstance(reply, RpcError):  # So that the SDK's span of the request shows the error.
        return [{"jsonrpc": "2.0", "id": delivery.id, "error": {"code": reply.code or 0, "message": reply.message}}]
    return [{"jsonrpc": "2.0", "id": delivery.id, "result": {}}]
