"""What a flow remembers from one run to the next.

Each change is a blob of its own, named by when its author read the state, and later names win. So a run that ends late
cannot undo what a newer one has stored, and no two writers need a lock.
"""

import time
from typing import Any

from chainstay import limits
from chainstay.errors import ChainstayError
from chainstay.json_values import digest, dumps, loads
from chainstay.protocol.record import Message
from chainstay.storage.blobs import Blobs, MissingBlobError


class Change(Message):
    """Values to lay over a flow's state. Null drops one."""

    flow: str
    order: int
    """When its author read the state, in microseconds. That is later than all it read, whatever the clocks say."""
    values: dict[str, Any]


async def read(blobs: Blobs, flow: str) -> Change:
    """The whole state, with the order that a change made from it gets."""
    changes = (await _changes(blobs, flow)).values()
    values = {name: value for change in changes for name, value in change.values.items()}
    order = max([time.time_ns() // 1000, *(change.order + 1 for change in changes)])
    return Change(flow=flow, order=order, values={name: value for name, value in values.items() if value is not None})


async def write(blobs: Blobs, change: Change) -> None:
    content = content_of(change)
    await blobs.put(f"{_folder(change.flow)}/{change.order:020}-{digest(content)}", content)
    settled: set[str] = set()
    for key, each in reversed((await _changes(blobs, change.flow)).items()):
        if settled.issuperset(each.values):
            await blobs.delete(key)
        settled.update(each.values)


def content_of(change: Change) -> bytes:
    if len(content := dumps(vars(change))) > limits.STATE_BYTES:
        message = f"What {change.flow} is to remember is larger than the limit of {limits.STATE_BYTES:,} bytes."
        raise ChainstayError("too_large", message)
    return content


def parse(content: bytes) -> Change:
    return Change(**loads(content))  # Pydantic's own parser would round a long number.


async def _changes(blobs: Blobs, flow: str) -> dict[str, Change]:
    """Oldest first. A listing that overlaps a writer may miss both its blob and the one replaced, so two must agree."""
    names = await blobs.names(_folder(flow))
    while True:
        keys = [f"{_folder(flow)}/{name}" for name in names]
        try:
            changes = dict(zip(keys, await blobs.load_all(keys, parse), strict=True))
        except MissingBlobError:
            changes = None
        before, names = names, await blobs.names(_folder(flow))
        if changes is not None and names == before:
            return changes


def _folder(flow: str) -> str:
    return f"state/{digest(flow.encode())}"
