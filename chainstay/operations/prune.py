"""Removes the blobs of runs that Temporal has forgotten. Whatever is in doubt is kept.

The store holds `runs/ID/TOKEN/...` for each run that has had an id, and `runs/ID/payloads/...` for the large payloads
in the histories of that id.
"""

import asyncio
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field

from temporalio.client import Client, WorkflowExecution

from chainstay.clients.temporal import describe
from chainstay.clients.workflow_ids import cut_head
from chainstay.operations.executions import run_of
from chainstay.protocol.messages import launch_key, state_key
from chainstay.storage import once_keys
from chainstay.storage.blobs import Blobs, run_folder
from chainstay.storage.journal import generation_of
from chainstay.storage.namespace_marker import MARKER, marker_name

GRACE_SECONDS = 3600.0
"""A launch is stored before its workflow starts, and the list of workflows lags. Neither takes this long."""
_ENDING_SECONDS = 60.0
"""A run stores its result within this long of its last state."""


@dataclass
class Folder:
    """One run's journal, or the large payloads of one id."""

    path: str
    blobs: int = 0
    bytes: int = 0
    written: float = 0
    names: set[str] = field(default_factory=set)
    """The names of the blobs directly in it."""
    generations: set[int] = field(default_factory=set)
    """The run's attempts that have made calls, by number."""
    owner: str = ""
    """The id of its workflow."""

    @property
    def is_payloads(self) -> bool:
        return self.path.endswith("/payloads")

    @property
    def began(self) -> bool:
        """Whether its last launch was taken up, so that no workflow is still to start from it."""
        keys = {f"{self.path}/{name}" for name in self.names}
        launches = [number for number in range(len(keys)) if launch_key(self.path, number) in keys]
        return bool(launches) and (launches[-1] in self.generations or state_key(self.path, launches[-1]) in keys)


@dataclass
class Pruned:
    """What was removed, or would be."""

    runs: list[str] = field(default_factory=list)
    blobs: int = 0
    bytes: int = 0
    others: int = 0
    """Folders that were left alone, because they are another namespace's or do not say whose they are."""


async def prune(client: Client, blobs: Blobs, *, dry_run: bool = False) -> Pruned:
    return await _Pruner(client, blobs).run(dry_run=dry_run)


class _Pruner:
    """One look through the store, held against what Temporal knows."""

    def __init__(self, client: Client, blobs: Blobs) -> None:
        self._client = client
        self._blobs = blobs
        self._quiet_since = time.time() - GRACE_SECONDS
        self._ids: set[str] = set()
        self._needed: set[str] = set()
        """Journals, and whole ids' folders where a workflow does not say which journal is its own."""

    async def run(self, *, dry_run: bool) -> Pruned:
        # The store is read before Temporal, so that whatever starts meanwhile is either known or not seen at all.
        folders = await self._survey("runs")
        marker = await marker_name(self._client)
        async for found in self._client.list_workflows():
            await self._retain(found)
        async for schedule in await self._client.list_schedules():
            self._ids.add(schedule.id)
        journals = [folder for folder in folders if not folder.is_payloads]
        ours = [folder for folder in journals if {name for name in folder.names if name.startswith(MARKER)} == {marker}]
        payloads = {folder.path.rpartition("/")[0]: folder for folder in folders if folder.is_payloads}
        gone = [folder for folder in ours if await self._is_forgotten(folder, marker, payloads)]
        doomed = [*await self._payloads_of(gone, journals, list(payloads.values())), *gone]
        pruned = Pruned(others=len(journals) - len(ours))
        for folder in doomed:
            if dry_run or await self._remove(folder, "owner" if folder.is_payloads else marker):
                pruned.runs += [] if folder.is_payloads else [folder.owner]
                pruned.blobs += folder.blobs
                pruned.bytes += folder.bytes
        if not dry_run:
            await self._prune_once_jobs()
            await asyncio.to_thread(self._blobs.remove_empty_folders, "runs", self._quiet_since)
        return pruned

    async def _survey(self, prefix: str) -> list[Folder]:
        folders: dict[str, Folder] = {}
        async for key, size, written in self._blobs.walk(prefix):
            *parts, name = key.split("/", 3)
            if len(parts) == 3:
                path = "/".join(parts)
                folder = folders.get(path) or folders.setdefault(path, Folder(path))
                folder.blobs += 1
                folder.bytes += size
                folder.written = max(folder.written, written)
                if "/" not in name:
                    folder.names.add(name)
                elif (generation := generation_of(name)) is not None:
                    folder.generations.add(generation)
        return list(folders.values())

    async def _retain(self, found: WorkflowExecution) -> None:
        run = await run_of(found)
        self._ids.add(found.id)
        self._needed.add(run.root if run else run_folder(found.id))

    async def _is_forgotten(self, journal: Folder, marker: str, payloads: dict[str, Folder]) -> bool:
        parent = journal.path.rpartition("/")[0]
        if self._needed & {journal.path, parent} or not await self._read_owner(journal, marker):
            return False
        family = _family(journal.owner)
        for name in family:
            await self._look_up(name)
        if self._needed & {journal.path, parent} or self._ids.intersection(family[:-1]):
            return False
        last_payload = payloads[parent].written if parent in payloads else -math.inf
        if max(journal.written, last_payload) < self._quiet_since:
            return True
        used_again = journal.owner in self._ids or last_payload > journal.written + _ENDING_SECONDS
        return journal.began and not used_again

    async def _payloads_of(self, gone: list[Folder], journals: list[Folder], payloads: list[Folder]) -> list[Folder]:
        """A sub-flow's payloads are in its parents' histories too, so they go only with the whole family."""
        leaving = {folder.path for folder in gone}
        goes: dict[str, set[bool]] = defaultdict(set)
        for journal in journals:
            goes[journal.path.rpartition("/")[0]].add(journal.path in leaving)
        found = []
        for folder in payloads if gone else ():
            family = _family(folder.owner) if await self._read_owner(folder, "owner") else []
            if head := cut_head(folder.owner):
                family += [name for name in {*self._ids, *await self._owners(journals)} if name.startswith(head)]
            all_go = {each for name in family for each in goes[run_folder(name)]} == {True}
            if all_go and not self._ids.intersection(family):
                found.append(folder)
        return found

    async def _owners(self, journals: list[Folder]) -> list[str]:
        """Those of every namespace."""
        marked = ((each, name) for each in journals for name in each.names if name.startswith(MARKER))
        return [each.owner or await self._read_owner(each, name) for each, name in marked]

    async def _read_owner(self, folder: Folder, name: str) -> str:
        folder.owner = (await self._blobs.find(f"{folder.path}/{name}") or b"").decode()
        return folder.owner

    async def _look_up(self, workflow_id: str) -> None:
        """Unlike the list, this is never behind."""
        if found := await describe(self._client, workflow_id):
            await self._retain(found)

    async def _prune_once_jobs(self) -> None:
        """The journal of a job under a `once` key goes once the key has succeeded and its last run is pruned."""
        for name in await self._blobs.names(once_keys.JOBS):
            journal = f"{once_keys.JOBS}/{name}"
            owner: list[str] | None = await self._blobs.load_if_there(f"{journal}/{once_keys.OWNER}")
            if owner and not await self._blobs.names(owner[1]):
                record = await once_keys.read(self._blobs, owner[0])
                if record and "output" in record:
                    await self._blobs.delete_folder(journal, last=once_keys.OWNER)

    async def _remove(self, folder: Folder, label: str) -> bool:
        if [each.written for each in await self._survey(folder.path)] != [folder.written]:
            return False  # It is in use after all.
        await self._blobs.delete_folder(folder.path, last=label)
        return True


def _family(workflow_id: str) -> list[str]:
    """The ids of a sub-flow's parents, outermost first, and then its own."""
    parts = workflow_id.split("/")
    return [name for end in range(len(parts)) if (name := "/".join(parts[: end + 1]))]
