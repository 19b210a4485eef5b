"""A row's large value has a blob of its own, since the entries of a whole page are held in memory together."""

import asyncio

from chainstay.json_values import dumps
from chainstay.storage.blobs import Blobs
from chainstay.storage.entries import Entry
from chainstay.storage.values import Values

LARGEST_IN_ENTRY = 64 * 1024


async def set_apart(values: Values, entry: Entry) -> None:
    def store() -> str | None:
        content = dumps({name: entry.get(name) for name in ("value", "rest") if name in entry})
        return values.store(content) if len(content) > LARGEST_IN_ENTRY else None

    if key := await asyncio.to_thread(store):
        entry["apart"] = key
        del entry["value"]
        entry.pop("rest", None)


def whole(blobs: Blobs, entry: Entry) -> Entry:
    """The entry, or a copy with the value that was set apart. Blocks."""
    return entry | blobs.load_blocking(entry["apart"]) if "apart" in entry else entry
