"""The events that a run has been sent. Each is created only if its name is free, so a repeated one changes nothing."""

import asyncio
import time
from typing import Any

from chainstay import limits
from chainstay.errors import ChainstayError
from chainstay.json_values import digest, dumps
from chainstay.protocol.messages import Run
from chainstay.storage.blobs import Blobs


def checked_name(name: str) -> str:
    if not 0 < len(name.strip()) <= limits.EVENT_NAME or not name.isprintable():
        message = f"An event's name is one line of 1 to {limits.EVENT_NAME} characters, which {name[:40]!r} is not."
        raise ChainstayError("invalid_input", message)
    return name.strip()


def check_size(value: Any) -> None:
    if len(dumps(value)) > limits.EVENT_BYTES:
        raise ChainstayError("too_large", f"An event's value is larger than the limit of {limits.EVENT_BYTES:,} bytes.")


async def keep(blobs: Blobs, journal: str, name: str, value: Any) -> bool:
    """Says whether the event is new."""
    name = checked_name(name)
    check_size(value)
    return await blobs.create(_key(journal, name), dumps({"name": name, "at": time.time(), "value": value}))


async def is_kept(blobs: Blobs, journal: str, name: str) -> bool:
    return await blobs.exists(_key(journal, checked_name(name)))


async def is_listening(blobs: Blobs, root: str) -> bool:
    """Whether any step of the outermost run has begun to wait. Ask after `keep`: until then, nothing need be woken."""
    return await blobs.exists(_listening_key(root))


class Inbox:
    """The events that one batch sees: those of its run, and of the runs that this is a sub-flow of."""

    def __init__(self, blobs: Blobs, run: Run, *, many: bool) -> None:
        """For `many` names, one listing costs less than a look for each."""
        self._blobs = blobs
        self._run = run
        self._many = many
        self._listed: set[str] | None = None
        self._opening = asyncio.Lock()

    async def has(self, name: str) -> bool:
        return await self._find(name) is not None

    async def value_of(self, name: str) -> Any:
        return (await self._blobs.load(await self._find(name) or ""))["value"]

    async def _find(self, name: str) -> str | None:
        async with self._opening:
            if self._listed is None:
                # Before the first look, so that an event which this misses is followed by a signal.
                if not await is_listening(self._blobs, self._run.root):
                    await self._blobs.put(_listening_key(self._run.root), b"true")
                folders = [f"{journal}/events" for journal in self._run.inboxes if self._many]
                self._listed = {f"{folder}/{each}" for folder in folders for each in await self._blobs.names(folder)}
        for key in (_key(journal, name) for journal in self._run.inboxes):
            if key in self._listed or (not self._many and await self._blobs.exists(key)):
                return key
        return None


def _key(journal: str, name: str) -> str:
    return f"{journal}/events/{digest(name.encode())}"


def _listening_key(root: str) -> str:
    return f"{root}/listening"
