"""The most input tokens that a request can be billed for."""

from collections.abc import Iterator

from chainstay.clients.claude.client import Account, Claude
from chainstay.clients.claude.fitting import IMAGE_TOKENS, leaves
from chainstay.clients.claude.models import context_window
from chainstay.clients.claude.reply import Json
from chainstay.json_values import dumps

_PREAMBLE_TOKENS = 1_000
"""For the instructions that the API adds to a request with tools or a schema."""


def input_bound(body: Json) -> int:
    """No text has more tokens than bytes. The size of a document says nothing about its pages."""
    if has_document(body):
        return context_window(body["model"])
    images = [block for block in _blocks(body) if block["type"] == "image"]
    text = len(dumps(body)) - sum(len(dumps(image)) for image in images)
    preamble = _PREAMBLE_TOKENS * (("tools" in body) + ("format" in body.get("output_config", ())))
    return min(text + IMAGE_TOKENS * len(images) + preamble, context_window(body["model"]))


async def counted_bound(claude: Claude, account: Account, body: Json) -> int:
    """A closer bound, from the API's own count. That is free, and is said to be off by a little."""
    counted = await claude.count_tokens(account, body)
    return input_bound(body) if counted is None else counted + counted // 20 + 100


def has_document(body: Json) -> bool:
    return any(block["type"] == "document" for block in _blocks(body))


def _blocks(body: Json) -> Iterator[Json]:
    return (block for message in body["messages"] for block in leaves(message["content"]))
