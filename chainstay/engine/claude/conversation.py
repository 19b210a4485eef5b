"""A conversation with Claude, as it is stored: its opening, and then one exchange for each reply.

An exchange is written once and never changed, so history holds only the conversation's place, a stalled worker
cannot fork it, and `retry` carries on after the last reply.
"""

import asyncio
from functools import reduce
from typing import Any

from cachetools import LRUCache

from chainstay.clients.claude.messages import calls_of, sendable, text_of
from chainstay.clients.claude.prices import cost_counts
from chainstay.clients.claude.reply import Json, Reply
from chainstay.engine.call import CallContext
from chainstay.engine.claude.conversation_store import ConversationStore, InBlobs, InEntries
from chainstay.engine.claude.prompts import Prompt
from chainstay.json_values import digest, dumps
from chainstay.protocol.record import Message, Usage, add_counts, usage_and_cost
from chainstay.storage.blobs import Blobs, MissingBlobError

PROMPT_DIFFERS = "Tools may have written already, so the conversation went on from its first prompt, which now differs."


class Offer(Message):
    """A tool that Claude is offered."""

    source: str | None
    """Its MCP server; None for one of the agent's own."""
    name: str
    description: str
    input_schema: Json
    write: bool

    def part(self, seen_as: str) -> str:
        """The part of the step that runs it, given the name that Claude sees."""
        return f"own:{self.name}" if self.source is None else f"mcp:{seen_as}"


class Toolset(Message):
    """The tools of a conversation. Thinking is signed against them, so they never change."""

    offers: dict[str, Offer] = {}
    """By the name that Claude sees."""
    tools: list[Json] = []


class Opening(Toolset):
    """How a conversation begins."""

    prompt: Prompt


class Exchange(Message):
    """One reply of Claude's, and what it was a reply to."""

    said: list[Json] = []
    """The user's blocks that Claude replied to, unless it replied to the opening or carried on after a pause."""
    whole: list[Json] = []
    """The same blocks with their tool results whole, if any was cut."""
    message: Json
    events: list[Json]
    wrote: bool = False
    """Whether a tool had written by then."""
    doubted: list[str] = []
    """Tools that may have taken effect without Claude getting their result."""
    corrected: bool = False
    """Claude has been told once that its answer does not fit the schema."""
    schema_in_words: bool = False
    """The API refused the schema, so the system prompt holds it."""

    @property
    def reply(self) -> Reply:
        return Reply(self.message, self.events)

    @property
    def calls(self) -> list[Json]:
        return [block for block in self.message["content"] if block["type"] == "tool_use"]


_toolsets: LRUCache[str, Toolset] = LRUCache(64)


class Conversation:
    """The pieces of one conversation."""

    def __init__(self, context: CallContext, folder: str) -> None:
        self.folder = folder
        self._context = context
        self._store = _store_for(context)

    @classmethod
    async def of(cls, context: CallContext, call: str, prompt: Prompt) -> "Conversation":
        """The conversation that a call has about this prompt, unless it is bound to an earlier one."""
        base = f"{context.job_run.journal}/conversations/{call}"
        own = f"{base}/{digest(dumps(prompt))[:16]}"
        bound = await _store_for(context).find(f"{base}/bound")
        if bound and bound != own:
            prompt.notes.append(PROMPT_DIFFERS)
        return cls(context, bound or own)

    async def bind(self) -> None:
        """Ties the call to this conversation before a write, since starting over with a changed prompt would repeat the
        write.
        """
        await self._store.create(f"{self.folder.rpartition('/')[0]}/bound", self.folder)

    async def begin(self, opening: Opening) -> None:
        stored = self._cleaned(opening.model_dump(exclude={"offers", "tools"} if self._context.entries else None))
        if self._context.entries:
            stored["toolset"] = await self._share(opening)
        await self._store.create(f"{self.folder}/opening", stored)

    async def opening(self) -> Opening:
        return await read_opening(self._store, self._context.values.blobs, self.folder)

    async def length(self) -> int:
        return await self._store.count(f"{self.folder}/turns")

    async def exchanges(self, start: int, stop: int) -> list[Exchange]:
        return await read_exchanges(self._store, self.folder, start, stop)

    async def find(self, turn: int) -> Exchange | None:
        found = await self._store.find(_turn_key(self.folder, turn))
        return None if found is None else Exchange.model_validate(found)

    async def append(self, turn: int, exchange: Exchange, *, writes: bool) -> Exchange:
        """Gives the exchange that stands, which is another attempt's if that was first."""
        stored = self._cleaned(exchange.model_dump())
        if writes:
            await self.bind()
        if await self._store.create(_turn_key(self.folder, turn), stored):
            return Exchange.model_validate(stored)
        return (await self.exchanges(turn, turn + 1))[0]

    async def _share(self, opening: Opening) -> str:
        """The rows of a table are mostly offered the same tools, which are stored once."""
        values, toolset = self._context.shared.top.values, {"offers": opening.offers, "tools": opening.tools}
        key = f"{self._context.job_run.journal}/toolset-{digest(dumps(toolset))}"
        if not values.has_stored(key):
            await asyncio.to_thread(values.store, dumps(self._cleaned(opening.model_dump(include=set(toolset)))), key)
        return key

    def _cleaned(self, value: dict[str, Any]) -> dict[str, Any]:
        return self._context.redacted.without_credentials(value, dumps(value))  # type: ignore[no-any-return]


def _store_for(context: CallContext) -> ConversationStore:
    values = context.shared.runtime.values(context.job_run)  # A `once` key's journal outlasts the run.
    return InEntries(context.entries, values) if context.entries else InBlobs(values.blobs)


async def read_opening(store: ConversationStore, blobs: Blobs, folder: str) -> Opening:
    stored = await _needed(store, f"{folder}/opening")
    opening = Opening.model_validate(stored)
    if key := stored.get("toolset"):
        toolset = _toolsets.get(key) or _toolsets.setdefault(key, Toolset.model_validate(await blobs.load(key)))
        opening.offers, opening.tools = toolset.offers, toolset.tools
    return opening


async def read_exchanges(store: ConversationStore, folder: str, start: int, stop: int) -> list[Exchange]:
    return [Exchange.model_validate(await _needed(store, _turn_key(folder, turn))) for turn in range(start, stop)]


async def _needed(store: ConversationStore, key: str) -> Any:
    if (found := await store.find(key)) is None:
        raise MissingBlobError(f"{key} is not in the blob store. Restore the newest copy of the store.")
    return found


def _turn_key(folder: str, turn: int) -> str:
    return f"{folder}/turns/{turn:07}"


def later_messages(exchanges: list[Exchange], said: list[Json]) -> list[Json]:
    """What follows the prompt in the next request."""
    turns = [turn for each in exchanges for turn in (("user", each.said), ("assistant", each.message["content"]))]
    return [{"role": role, "content": kept} for role, blocks in (*turns, ("user", said)) if (kept := sendable(blocks))]


def usage_of(exchanges: list[Exchange]) -> Usage:
    return reduce(add_counts, (each.reply.usage for each in exchanges), {})


def spoken(exchanges: list[Exchange]) -> str:
    return text_of(block for each in exchanges for block in each.message["content"])


def output_of(opening: Opening, exchanges: list[Exchange]) -> dict[str, Any]:
    """The step's output, the same whoever called the tools."""
    last = exchanges[-1].reply
    blocks = [block for each in exchanges for block in (*(each.whole or each.said), *each.message["content"])]
    events = [event for each in exchanges for event in (*filter(_is_result, each.whole or each.said), *each.events)]
    costs = (cost_counts(opening.prompt.model, each.reply.usage) for each in exchanges)
    return {
        "text": spoken(exchanges),
        "events": events if opening.prompt.stream else [],
        "raw": last.message if opening.prompt.include_raw else None,
        "tool_calls": calls_of(blocks, {name: (each.source, each.name) for name, each in opening.offers.items()}),
        **usage_and_cost(reduce(add_counts, costs, usage_of(exchanges))),
        "model": last.message.get("model") or opening.prompt.model,
        "stop_reason": last.stop_reason,
    }


def _is_result(block: Json) -> bool:
    return bool(block["type"] == "tool_result")
