"""Cuts a turn's tool results to what the next request has room for, and tells Claude what is missing.

Only the newest results are cut. Claude's thinking is signed against all that came before it, so the API refuses a
conversation whose earlier messages have changed.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from chainstay.clients.claude import images
from chainstay.clients.claude.models import context_window
from chainstay.clients.claude.reply import Json
from chainstay.json_values import dumps

_REQUEST_BYTES = 32_000_000
_TEXT_RESERVE = 8_000_000  # Images leave this much of a request for the text of this turn and of later ones.
_MOST_IMAGES = 100
_MOST_LARGE_IMAGES = 20
IMAGE_TOKENS = 4_800  # The API scales an image down until it costs no more.
_REPLY_TOKENS = 32_000  # The most that is kept free for the reply.
_BLOCK_TOKENS = 8
_RESULT_TOKENS = 150  # Its id, and the notes about what is missing.
_NO_ROOM = "the conversation has no room for more"


@dataclass(frozen=True)
class Room:
    """What more a request can take."""

    tokens: int
    images: int
    image_bytes: int


def room_in(body: Json, tokens_used: int) -> Room:
    """The room left in a request. `tokens_used` is the API's count for the last request and its reply."""
    blocks = [block for message in body["messages"] for block in leaves(message["content"])]
    shown = [block for block in blocks if block["type"] == "image"]
    # A gateway may report no usage.
    used = max(tokens_used, sum(len(block["text"]) for block in blocks if block["type"] == "text") // 4)
    free_bytes = _REQUEST_BYTES - len(dumps(body))
    return Room(
        # JSON takes up to six bytes to write one.
        tokens=min(context_window(body["model"]) - min(body["max_tokens"], _REPLY_TOKENS) - used, free_bytes // 6),
        images=(_MOST_IMAGES if all(map(images.is_small, shown)) else _MOST_LARGE_IMAGES) - len(shown),
        image_bytes=free_bytes - _TEXT_RESERVE,
    )


def fit_results(results: list[Json], room: Room, limit: int = 50_000) -> list[Json]:
    """The `tool_result` blocks as Claude may see them, each with at most `limit` characters of its text.

    Where they do not all fit, the short ones stay whole and the long ones share the rest equally.
    """
    fitter = _Fitter(room, limit)
    fitted = list(results)
    tokens = room.tokens - _RESULT_TOKENS * len(results)
    shortest_first = sorted(range(len(results)), key=lambda index: tokens_of(results[index]["content"]))
    for done, index in enumerate(shortest_first):
        content, notes = fitter.fit(results[index]["content"], tokens // (len(results) - done))
        fitted[index] = results[index] | {"content": [*content, *({"type": "text", "text": note} for note in notes)]}
        tokens -= tokens_of(content)
    return fitted


def tokens_of(content: list[Json]) -> int:
    """The most that these blocks can cost: text such as base64 or emoji comes near to a token for each byte."""
    return sum(
        _BLOCK_TOKENS + len(block["text"].encode()) if block["type"] == "text" else IMAGE_TOKENS
        for block in leaves(content)
    )


class _Fitter:
    def __init__(self, room: Room, limit: int) -> None:
        self._images = room.images
        self._image_bytes = room.image_bytes
        self._limit = limit

    def fit(self, content: list[Json], tokens: int) -> tuple[list[Json], list[str]]:
        """The blocks of one result that fit, and notes about the others. Text has the first claim on the room."""
        kept: dict[int, Json] = {}
        texts = {index: block["text"] for index, block in enumerate(content) if block["type"] == "text"}
        shown = 0
        for index, text in texts.items():
            start = text[: self._limit - shown].encode()[: max(tokens - _BLOCK_TOKENS, 0)].decode(errors="ignore")
            if start.strip():
                kept[index] = {"type": "text", "text": start}
                shown += len(start)
                tokens -= tokens_of([kept[index]])
            if start != text:
                break
        missing: Counter[str] = Counter()
        for index, block in enumerate(content):
            if index in texts:
                continue
            image = self._take(block) if tokens >= IMAGE_TOKENS and self._images > 0 else _NO_ROOM
            if isinstance(image, str):
                missing[image] += 1
            else:
                kept[index] = image
                tokens -= IMAGE_TOKENS
        notes = [f"[{count:,} of this result's images cannot be shown: {why}.]" for why, count in missing.items()]
        if shown < (length := sum(map(len, texts.values()))):
            notes.append(
                f"[This result was cut: you see the first {shown:,} of its {length:,} characters. "
                "The tool ran in full. If you need the rest, ask for a smaller part, but do not repeat a write.]"
            )
        return [kept[index] for index in sorted(kept)], notes

    def _take(self, block: Json) -> Json | str:
        """The image as it can be sent, or why it cannot."""
        image = images.acceptable(block)
        if image is None:
            return "the data is damaged, too large, or of a kind that you cannot see"
        if len(image["source"]["data"]) > self._image_bytes:
            self._images = 0  # Decoding any number of others, only to leave them out too, would take long.
            return _NO_ROOM
        self._images -= 1
        self._image_bytes -= len(image["source"]["data"])
        return image


def leaves(content: str | list[Json]) -> Iterator[Json]:
    for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if block["type"] == "tool_result":
            yield from leaves(block["content"])
        else:
            yield block
