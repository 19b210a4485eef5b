"""Gets one reply in a conversation, in a form that the API accepts.

Some of the API's limits cannot be worked out beforehand: how complex a schema it will compile, or the context window of
a model behind a gateway. A request that it refuses has run nothing and cost nothing, so a plainer one follows it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from chainstay.clients.claude.fitting import IMAGE_TOKENS, fit_results, room_in, tokens_of
from chainstay.clients.claude.output_schema import with_schema, with_schema_in_words
from chainstay.clients.claude.reply import Json, RefusedError, Reply
from chainstay.clients.memory import at_once

_LEAST_TOKENS = 1_000
_SHORT_TOKENS = IMAGE_TOKENS - 1
"""A conversation this short has no new image, and is fitted in less time than it takes to hand it to a thread."""


@dataclass(frozen=True)
class Taken:
    """A reply, and how it was asked for, which the conversation's later requests must repeat."""

    reply: Reply
    said: list[Json]
    schema_in_words: bool


async def take_turn(
    send: Callable[[Json], Awaitable[Reply]],
    body: Json,
    said: list[Json],
    *,
    tokens_used: int,
    max_tool_result: int,
    schema: Json | None,
    schema_in_words: bool,
) -> Taken:
    """Sends `body` and then `said`, the user's new blocks, among which the tool results are whole."""
    results = [block for block in said if block["type"] == "tool_result"]
    others = [block for block in said if block["type"] != "tool_result"]
    compute: Any = at_once if not results or _is_short(results, tokens_used) else asyncio.to_thread
    room = await compute(room_in, body, tokens_used) if results else None
    while True:
        fitted = await compute(fit_results, results, room, max_tool_result) if room else []
        last = [{"role": "user", "content": [*fitted, *others]}] if said else []
        request = body | {"messages": [*body["messages"], *last]}
        if schema is not None:
            request = (with_schema_in_words if schema_in_words else with_schema)(request, schema)
        try:
            return Taken(await send(request), [*fitted, *others], schema_in_words)
        except RefusedError as error:
            if error.fault == "schema" and "format" in request.get("output_config", ()):
                schema_in_words = True
            elif error.fault == "image" and room and room.images > 0:
                room = replace(room, images=0)
            elif error.fault == "length" and room and room.tokens > _LEAST_TOKENS:
                room = replace(room, tokens=min(room.tokens, tokens_of(fitted)) // 4)
            else:
                raise


def _is_short(results: list[Json], tokens_used: int) -> bool:
    return 0 < tokens_used < _SHORT_TOKENS - tokens_of(results)
