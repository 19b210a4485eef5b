"""What was asked in one message batch, and what came back.

Results come in any order, and rows are gone through in the order in which they were asked. So results are sorted into
shards by their request's position, and only a few shards are in memory at a time.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from chainstay.json_values import digest, dumps, loads
from chainstay.storage.blobs import Blobs

SHARD = 500
_BUFFER_BYTES = 32_000_000


class Asked(NamedTuple):
    """One request of a batch."""

    custom_id: str
    digest: str
    model: str
    max_tokens: int
    """As it was sent, which under `max_cost` may be lower than the step's."""
    lowered: bool
    input_tokens: int
    """The most that it was taken to have; 0 without `max_cost`."""


class BatchFiles:
    """The folder of one batch."""

    def __init__(self, blobs: Blobs, folder: str) -> None:
        self._blobs = blobs
        self._folder = folder
        self._unsaved: dict[int, list[bytes]] = defaultdict(list)
        self._unsaved_bytes = 0

    async def save_requests(self, requests: list[Asked]) -> None:
        await self._blobs.put(f"{self._folder}/requests", dumps(requests))

    async def requests(self) -> list[Asked]:
        stored: list[list[Any]] = await self._blobs.load(f"{self._folder}/requests")
        return [Asked(*each) for each in stored]

    async def add_result(self, position: int, result: Any) -> None:
        self._unsaved[position // SHARD].append(line := dumps([position, result]))
        self._unsaved_bytes += len(line)
        if self._unsaved_bytes > _BUFFER_BYTES:
            await self.save_results()

    async def save_results(self) -> None:
        """A part is named by its content, so a download that is begun again overwrites nothing."""
        for shard, lines in self._unsaved.items():
            content = b"[%s]" % b",".join(lines)
            await self._blobs.put(f"{self._folder}/results-{shard}/{digest(content)}", content)
        self._unsaved.clear()
        self._unsaved_bytes = 0

    async def results(self, shard: int) -> dict[int, Any]:
        """By position."""
        folder = f"{self._folder}/results-{shard}"
        parts = await self._blobs.load_all([f"{folder}/{name}" for name in await self._blobs.names(folder)], loads)
        return {position: result for part in parts for position, result in part}
