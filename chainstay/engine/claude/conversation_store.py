"""Where the pieces of a conversation are kept: each in a blob, or for an inline job among its row's entries."""

from typing import Any, Protocol

from chainstay.engine.inner_entries import InnerEntries
from chainstay.json_values import dumps
from chainstay.protocol.messages import Value
from chainstay.storage.blobs import Blobs
from chainstay.storage.values import Values


class ConversationStore(Protocol):
    """JSON by key. What has been stored never changes."""

    async def find(self, key: str) -> Any:
        """None if there is none."""

    async def create(self, key: str, value: Any) -> bool:
        """False if another attempt was first."""

    async def count(self, folder: str) -> int: ...


class InBlobs:
    """For a conversation whose turns are activities, which any worker may run."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    async def find(self, key: str) -> Any:
        # The name of the conversation that a call is bound to is plain text.
        return await (
            self._blobs.load_if_there(key, _text) if key.endswith("/bound") else self._blobs.load_if_there(key)
        )

    async def create(self, key: str, value: Any) -> bool:
        return await self._blobs.create(key, value.encode() if isinstance(value, str) else dumps(value))

    async def count(self, folder: str) -> int:
        return len(await self._blobs.names(folder))


class InEntries:
    """Takes no file and no sync of its own. A piece is stored no later than the write that it leads to."""

    def __init__(self, entries: InnerEntries, values: Values) -> None:
        self._entries = entries
        self._values = values

    async def find(self, key: str) -> Any:
        entry = self._entries.latest(_unit(key))
        return entry and await self._values.unpack(Value(**entry["value"]))

    async def create(self, key: str, value: Any) -> bool:
        if is_new := not self._entries.latest(_unit(key)):
            packed = await self._values.pack(value)
            self._entries.keep(_unit(key), value=packed.model_dump(exclude_defaults=True))
        return is_new

    async def count(self, folder: str) -> int:
        return sum(1 for _ in self._entries.under(_unit(folder)))


def _unit(key: str) -> str:
    return f"#{key.rpartition('/conversations/')[2]}"


def _text(content: bytes) -> str:
    if not content:
        raise ValueError("empty")
    return content.decode()
