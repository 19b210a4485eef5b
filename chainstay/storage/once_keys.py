"""`once`: keys remembered across runs.

A write claims its key before it is sent, so that neither an overlapping run nor the run after a crash sends it too.
"""

import time
from typing import Any

from chainstay.errors import ChainstayError
from chainstay.json_values import as_text, digest, dumps, loads
from chainstay.storage.blobs import Blobs


def once_key(flow: str, step: str, value: Any) -> str:
    text = as_text(value)
    if not text.strip():
        raise ChainstayError("invalid_arguments", "The `once` key is empty, so this call cannot be told from others.")
    return f"once/{digest(dumps([flow, step]))}/{digest(text.encode())}"


async def recall(blobs: Blobs, key: str) -> dict[str, Any] | None:
    """`{output}` after a success; `{call, run, until}` while a call holds the key."""
    content = await blobs.find(key)
    return None if content is None else loads(content)


async def claim(blobs: Blobs, key: str, call: str, run: str, seconds: float, *, take_over: bool) -> bool:
    """Others wait `seconds` for the outcome before they take it to be unknown."""
    content = dumps({"call": call, "run": run, "until": time.time() + seconds})
    if take_over:
        await blobs.put(key, content, durable=True)
    return take_over or await blobs.create(key, content)


async def remember(blobs: Blobs, key: str, output: Any) -> None:
    await blobs.put(key, dumps({"output": output}))


async def release(blobs: Blobs, key: str, call: str) -> None:
    """The call certainly had no effect."""
    if (held := await recall(blobs, key)) and held.get("call") == call:
        await blobs.delete(key)
