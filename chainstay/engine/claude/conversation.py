"""A conversation with Claude, in the blob store: its opening, and then one exchange for each reply.

An exchange is written once and never changed, so history holds only the conversation's place, a stalled worker
cannot fork it, and `retry` carries on after the last reply.
"""

from functools import reduce
from typing import Any, Self

from chainstay.clients.claude.messages import calls_of, sendable, text_of
from chainstay.clients.claude.prices import cost_counts
from chainstay.clients.claude.reply import Json, Reply
from chainstay.engine.call import CallContext
from chainstay.engine.claude.prompts import Prompt
from chainstay.json_values import digest, dumps, loads
from chainstay.protocol.record import Message, Usage, add_counts, usage_and_cost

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


class _Stored(Message):
    @classmethod
    def from_json(cls, content: bytes) -> Self:
        """Pydantic's own parser would round a long number."""
        return cls.model_validate(loads(content))


class Opening(_Stored):
    """How a conversation begins."""

    prompt: Prompt
    offers: dict[str, Offer] = {}
    """By the name that Claude sees. Thinking is signed against the tools, so they never change."""
    tools: list[Json] = []


class Exchange(_Stored):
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


class Conversation:
    """The blobs of one conversation."""

    def __init__(self, context: CallContext, folder: str) -> None:
        self.folder = folder
        self._blobs = context.values.blobs
        self._redacted = context.redacted

    @classmethod
    async def of(cls, context: CallContext, call: str, prompt: Prompt) -> "Conversation":
        """The conversation that a call has about this prompt, unless it is bound to an earlier one."""
        base = f"{context.job_run.journal}/conversations/{call}"
        own = f"{base}/{digest(dumps(prompt))[:16]}"
        bound = await context.values.blobs.load_if_there(f"{base}/bound", _folder_name)
        if bound and bound != own:
            prompt.notes.append(PROMPT_DIFFERS)
        return cls(context, bound or own)

    async def bind(self) -> None:
        """Comes before a write. Starting over with a changed prompt would repeat it."""
        await self._blobs.put(f"{self.folder.rpartition('/')[0]}/bound", self.folder.encode())

    async def begin(self, opening: Opening) -> None:
        await self._blobs.create(f"{self.folder}/opening", self._cleaned(opening))

    async def opening(self) -> Opening:
        return await self._blobs.load(f"{self.folder}/opening", Opening.from_json)

    async def length(self) -> int:
        return len(await self._blobs.names(f"{self.folder}/turns"))

    async def exchanges(self, start: int, stop: int) -> list[Exchange]:
        return await self._blobs.load_all([self._key(turn) for turn in range(start, stop)], Exchange.from_json)

    async def find(self, turn: int) -> Exchange | None:
        return await self._blobs.load_if_there(self._key(turn), Exchange.from_json)

    async def append(self, turn: int, exchange: Exchange, *, writes: bool) -> Exchange:
        """Gives the exchange that stands, which is another attempt's if that was first."""
        content = self._cleaned(exchange)
        if writes:
            await self.bind()
        if await self._blobs.create(self._key(turn), content):
            return Exchange.from_json(content)
        return await self._blobs.load(self._key(turn), Exchange.from_json)

    def _key(self, turn: int) -> str:
        return f"{self.folder}/turns/{turn:07}"

    def _cleaned(self, message: Message) -> bytes:
        content = dumps(message.model_dump())
        return dumps(self._redacted.without_credentials(loads(content), content))


def _folder_name(content: bytes) -> str:
    if not content:
        raise ValueError("empty")
    return content.decode()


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
