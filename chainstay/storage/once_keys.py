"""`once` keys in the blob store. They belong to a set: one flow's step against one system.

    once-sets/STEP/SYSTEM     names the set, and the folder that holds its keys
    once/FOLDER/KEY           a key
    once-jobs/NAME/           the journal of a sub-flow or agent under a key

Format 1 had no sets. It kept a step's keys in `once/STEP`, and the first system to use that folder adopts it.
"""

import os
from typing import Any, TypedDict

from chainstay.json_values import digest, dumps, loads
from chainstay.protocol.record import Message
from chainstay.storage.blobs import Blobs

JOBS = "once-jobs"
OWNER = "owner"
"""In a job's journal: its key, and the journal of the last run that used it. `prune` goes by these."""


class KeySet(Message):
    """The keys of one step against one system."""

    flow: str
    step: str
    system: str
    """What the connection calls it, or else its address. Empty for keys that no system has adopted yet."""
    address: str = ""
    named: bool = False
    folder: str
    file: str = ""
    """The flow's file, by which `check` knows a renamed flow."""

    @property
    def key(self) -> str:
        return f"once-sets/{_step_name(self.flow, self.step)}/{digest(self.system.encode())}"

    def key_blob(self, text: str) -> str:
        return f"{self.folder}/{digest(text.encode())}"


class KeyRecord(TypedDict, total=False):
    """A key's blob. With `output` its call has succeeded. Without, a call holds the key. Empty, it was damaged."""

    key: str
    output: Any
    literal: bool
    """The `[redacted]` in its output is ordinary data, and stands for no credential."""
    call: str
    run: str
    until: float
    """When others stop waiting for the call's outcome, and take it to be unknown."""
    task: bool
    """Present if the call may have become a task, and true while its run follows that."""
    journal: str
    """For a sub-flow or agent, where its own calls are recorded."""
    generation: int
    inline: bool
    """They were made inside a table's activity, which records them in its own way."""
    holder: str
    """The journal and generation of the run whose job has the key. Absent once the job has ended."""
    within: list[str]
    """For an inline job, the markers of the tables and jobs around it. Once one is there, it will not go on."""
    attempt: str
    """The journal and generation of the outermost of those."""
    wrote: bool


def _step_name(flow: str, step: str) -> str:
    return digest(dumps([flow, step]))


def new_set(flow: str, step: str, system: str, address: str) -> KeySet:
    """An adopted folder keeps its name, so each new one gets a name that no set has had."""
    folder = f"once/{os.urandom(16).hex() if system else _step_name(flow, step)}"
    return KeySet(flow=flow, step=step, system=system, address=address, folder=folder)


async def sets_of(blobs: Blobs, flow: str, step: str) -> list[KeySet]:
    folder = f"once-sets/{_step_name(flow, step)}"
    sets = await blobs.load_all([f"{folder}/{name}" for name in await blobs.names(folder)], KeySet.model_validate_json)
    first = new_set(flow, step, "", "")
    return (
        [*sets, first] if all(each.folder != first.folder for each in sets) and await has_keys(blobs, first) else sets
    )


async def all_sets(blobs: Blobs) -> list[KeySet]:
    return await blobs.load_all(await blobs.keys("once-sets"), KeySet.model_validate_json)


async def has_keys(blobs: Blobs, keys: KeySet) -> bool:
    async for _ in blobs.walk(keys.folder):
        return True
    return False


async def adopt(blobs: Blobs, old: KeySet, new: KeySet) -> bool:
    """Gives a set's folder to another system. False if a third was quicker."""
    token = f"once-adopted/{digest(dumps([old.folder, old.system]))}"
    if not await blobs.create(token, dumps(new.system)) and await blobs.load(token) != new.system:
        return False
    await blobs.put(new.key, dumps(new))
    if old.key != new.key:
        await blobs.delete(old.key)
    return True


async def read(blobs: Blobs, key: str) -> KeyRecord | None:
    content = await blobs.find(key)
    try:
        return None if content is None else loads(content)
    except ValueError:
        return KeyRecord()


async def swap(blobs: Blobs, key: str, old: KeyRecord | None, new: KeyRecord) -> bool:
    """Puts `new` in the place of `old`, unless another call has.

    The store's only atomic operation is to create a blob, so whoever first creates a marker for `old` wins.
    """
    content = dumps(new)
    decider = key if old is None else f"once-swaps/{digest(dumps([key, old]))}"
    winner = content if await blobs.create(decider, content) else await blobs.find(decider)
    # The winner may have died before it got this far.
    if old is not None and winner and (winner == content or await read(blobs, key) == old):
        await blobs.put(key, winner)
    return winner == content
