"""`once`: the part of the ledger that outlasts a run.

A write claims its key before it is sent, so that neither an overlapping run nor the run after a crash sends it too. A
sub-flow or agent under a key has a journal that belongs to the key, so the next run carries on after its writes.
"""

import asyncio
import os
import shlex
import time
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from temporalio import activity

from chainstay.clients.temporal import describe_open
from chainstay.connections.systems import System, system_of
from chainstay.engine.batch_context import BatchContext
from chainstay.errors import ChainstayError
from chainstay.json_values import dumps
from chainstay.storage import once_keys
from chainstay.storage.blobs import Blobs
from chainstay.storage.entries import ANY_TIME, Entry
from chainstay.storage.once_keys import KeyRecord, KeySet
from chainstay.storage.values import serialise
from chainstay.templates.render import WATCHER, render_text

_CALL_POLL = 0.1
_JOB_POLL = 6.0
markers_around: ContextVar[tuple[str, ...]] = ContextVar("markers_around", default=())
"""Inside an inline job, the markers of that job and of all the tables and jobs around it."""


def table_marker(shared: BatchContext) -> str:
    return f"{shared.journal.folder}/abandoned"


def markers_of_jobs(shared: BatchContext) -> list[str]:
    """Those around the jobs of a batch's step."""
    return [*markers_around.get(), *[table_marker(shared)] * shared.table]


async def abandon(blobs: Blobs, marker: str) -> None:
    """A table or a job has ended with jobs parked inside it, at any depth. This frees the keys that those hold."""
    await blobs.put(marker, b"true")


class OtherSystemError(ChainstayError):
    """The step's keys belong to another address. That is no single row's fault, so it stops the step."""


@dataclass(frozen=True)
class Held:
    """Another call has the key."""

    ask_again_in: float = 0
    """0 if the holder is a job of this very step, whose end brings the next batch."""
    doubt: str = ""
    """Set if its outcome will never be known."""
    lands_by: float = 0


class OnceKeys:
    """The keys of one batch's step."""

    def __init__(self, shared: BatchContext) -> None:
        self._shared = shared
        self._blobs = shared.runtime.blobs
        self._run = shared.batch.run
        self._holder = f"{self._run.journal}#{self._run.generation}"
        self._attempt = f"{shared.top.batch.run.journal}#{shared.top.batch.run.generation}"
        self._sets: dict[System, KeySet] = {}
        self._opening = asyncio.Lock()
        self._texts: dict[int, str] = {}
        self._first_steps: dict[str, Any] | None = None
        self._jobs = set(shared.batch.busy)

    async def attach(self, entry: Entry, written: str, scope: dict[str, Any]) -> None:
        """Renders the step's `once` template, and notes in the entry which blob holds that key."""
        text = await self._shared.compute(render_text, written, scope)
        if not text.strip():
            raise ChainstayError(
                "invalid_arguments", "The `once` key is empty, so this call cannot be told from others."
            )
        keys = await self._set_for(scope)
        entry["once"] = keys.key_blob(text)
        self._texts[id(entry)] = text
        for other in await self._first_spellings(text, written, scope):
            await self._take_over(entry, keys.key_blob(other))

    async def _set_for(self, scope: dict[str, Any]) -> KeySet:
        """Inside an inline job the system may differ from row to row, as a sub-flow's may with its input."""
        shared = self._shared
        async with self._opening:
            if not self._sets:
                await asyncio.to_thread(shared.runtime.catalog.scan)  # For `_first_spellings`.
            elif shared.table:
                return next(iter(self._sets.values()))
            flows = {name: each.flow for name, each in shared.recorded.flows.items()}
            seen = {name: value for name, value in scope.items() if name not in ("row", "chunk", WATCHER)}
            seen["run"] = {name: value for name, value in scope["run"].items() if name != "call_key"}
            system = await asyncio.to_thread(
                system_of, shared.step, shared.recorded.flow, flows, shared.runtime.catalog.declared, seen
            )
            if system not in self._sets:
                self._sets[system] = await self._find_set(system)
            return self._sets[system]

    async def _first_spellings(self, text: str, written: str, scope: dict[str, Any]) -> set[str]:
        """Other texts under which release 0.1.0 may have stored this key, since it redacted rows and results."""
        secrets = self._shared.runtime.secrets

        def redacted(value: Any) -> Any:
            return secrets.redact_all(value, serialise(value)[0])

        if self._first_steps is None or not self._shared.table:
            self._first_steps = await asyncio.to_thread(redacted, scope["steps"])
        row, found = redacted(scope.get("row")), {secrets.redact(text)}
        if row is not scope.get("row") or self._first_steps is not scope["steps"]:
            then = {name: value for name, value in scope.items() if name != WATCHER}
            then |= {"row": row, "steps": self._first_steps}
            with suppress(ChainstayError):
                found.add(await self._shared.compute(render_text, written, then))
        return found - {text}

    async def _take_over(self, entry: Entry, old: str) -> None:
        """Adopts a key that 0.1.0 stored under a redacted text.

        A success is moved to the real text; a claim stays where it is.
        """
        record = await once_keys.read(self._blobs, old)
        ours = ("", self._record(entry, None)["key"])  # Format 1 did not store a key's text.
        if record is None or record.get("key", "") not in ours or await self.read(entry) is not None:
            return
        if "output" in record and not self._run.options.dry_run:
            await self._blobs.create(entry["once"], dumps(record))
            await self._blobs.delete(old)
        else:
            entry["once"] = old

    def detach(self, entry: Entry) -> None:
        self._texts.pop(id(entry), None)

    async def read(self, entry: Entry) -> KeyRecord | None:
        return await once_keys.read(self._blobs, entry["once"])

    async def in_the_way(self, entry: Entry, record: KeyRecord | None, *, may_resend: bool) -> Held | None:
        """Why the call may not claim a key that has no success yet."""
        if record is None or ("journal" in record and "holder" not in record):
            return None
        is_ours = "holder" in record and record["run"] == self._run.id
        if is_ours and record["call"] == entry["key"]:
            return None
        if any([await self._blobs.exists(marker) for marker in record.get("within", ())]):
            return None
        if is_ours and record.get("attempt") == self._attempt:
            if record["within"][0] != table_marker(self._shared.top):
                return Held(_JOB_POLL)
            self._shared.top.key_awaited = True
            return Held()
        if is_ours:
            return Held() if record["call"] in self._jobs else None
        if "holder" in record:
            return Held(_JOB_POLL) if await describe_open(activity.client(), record["run"]) else None
        if record.get("call") == entry["key"]:
            return None
        if record.get("task") and await describe_open(activity.client(), record["run"]):
            return Held(_JOB_POLL)
        if time.time() <= record.get("until", 0):
            return Held(_CALL_POLL)
        if may_resend:
            return None
        if not record:
            return Held(doubt="This `once` key is damaged in the blob store, so an earlier run may have sent the call.")
        lands_by = ANY_TIME if "task" in record else record["until"]
        return Held(doubt=f"Run {record['run']} sent a call with this `once` key and saw no answer.", lands_by=lands_by)

    async def claim(self, entry: Entry, record: KeyRecord | None, until: float) -> bool:
        """Claims the key for a write.

        False if another call was quicker. Other runs wait for its outcome up to `until`.
        """
        claimed = self._record(entry, record) | {"until": until}
        if entry["lands_by"] == ANY_TIME:
            claimed["task"] = False
        return await once_keys.swap(self._blobs, entry["once"], record, claimed)

    async def note_task(self, entry: Entry, *, running: bool) -> None:
        """A task outlasts the claim's `until`, so others wait for as long as its run follows it."""
        record = await self.read(entry) if "once" in entry else None
        if record and record["call"] == entry["key"] and "output" not in record and record.get("task") != running:
            await once_keys.swap(self._blobs, entry["once"], record, record | {"task": running})

    async def claim_for_job(self, entry: Entry, record: KeyRecord | None) -> bool:
        """Claims the key for a sub-flow or agent.

        The job gets the journal in which an earlier one with this key wrote, or a new one.
        """
        if record and "journal" in record and (record["call"], record.get("holder")) == (entry["key"], self._holder):
            entry["shared"] = (record["journal"], record["generation"])
        else:
            if record and "journal" in record and (record.get("wrote", True) or record["run"] == self._run.id):
                journal, generation = record["journal"], record["generation"] + 1
            elif record is None and "shared" in entry:  # The key was forgotten, but the run's own writes stand.
                journal, generation = entry["shared"][0], entry["shared"][1] + 1
            else:
                journal, generation = f"{once_keys.JOBS}/{os.urandom(16).hex()}", 0
            new = self._record(entry, record) | {"journal": journal, "generation": generation, "holder": self._holder}
            if entry.get("inline"):
                new.update({"inline": True, "within": markers_of_jobs(self._shared), "attempt": self._attempt})
            await self._blobs.put(f"{journal}/{once_keys.OWNER}", dumps([entry["once"], self._run.root]))
            if not await once_keys.swap(self._blobs, entry["once"], record, new):
                return False
            entry["shared"] = (journal, generation)
        if not entry.get("inline"):
            self._jobs.add(entry["key"])
        return True

    async def remember(self, entry: Entry, output: Any) -> None:
        if not self._run.options.dry_run:
            known = None if id(entry) in self._texts else await self.read(entry)
            record = self._record(entry, known) | {"output": output}
            if await self._shared.redacted.is_literal(output, serialise(output)[0]):
                record["literal"] = True
            await self._blobs.put(entry["once"], dumps(record))

    async def release(self, entry: Entry) -> None:
        """Gives the claim up, because the write certainly had no effect or the job has ended short of success."""
        # An attempt that has been replaced would release the claim of the one that replaced it.
        replaced = self._shared.heartbeat.given_up or self._shared.journal.fenced
        record = None if replaced or "once" not in entry else await self.read(entry)
        if not record or "output" in record or record["call"] != entry["key"]:
            return
        if "journal" in record:
            record.pop("holder", None)
            await self._blobs.put(
                entry["once"], dumps(record | {"wrote": entry.get("write", False) or record["generation"] > 0})
            )
        else:
            await self._blobs.delete(entry["once"])

    def _record(self, entry: Entry, known: KeyRecord | None) -> KeyRecord:
        text = self._texts.get(id(entry)) or (known or {}).get("key", "")
        return KeyRecord(key=self._shared.secrets.clean_text(text), call=entry["key"], run=self._run.id)

    async def _find_set(self, system: System) -> KeySet:
        flow = self._shared.recorded.flow
        name, step = flow.outermost, flow.path_to(self._shared.step.id)
        ours = once_keys.new_set(name, step, system.name, system.address)
        ours.named, ours.file = system.named, flow.origin.path if flow.origin else ""
        sets = await once_keys.sets_of(self._blobs, name, step)
        for each in sets:
            if each.system == system.name:
                return each
        for each in sets:
            # Keys from before there were systems, or an address that has now been given a name.
            if not each.system or (not each.named and each.address == system.address):
                adopted = ours.model_copy(update={"folder": each.folder})
                if self._run.options.dry_run or await once_keys.adopt(self._blobs, each, adopted):
                    return adopted
                sets = await once_keys.sets_of(self._blobs, name, step)
        others = [] if system.named else [each for each in sets if await once_keys.has_keys(self._blobs, each)]
        if others:
            raise OtherSystemError("blocked", _other_system(others[0], system))
        if self._run.options.dry_run or await self._blobs.create(ours.key, dumps(ours)):
            return ours
        return await self._blobs.load(ours.key, KeySet.model_validate_json)  # Another run was quicker.


def _other_system(other: KeySet, system: System) -> str:
    move = shlex.join(
        ["chainstay", "once", "move", other.flow, other.step, "--from", other.system, "--to", system.name]
    )
    return (
        f"The step's `once` keys were made against {other.system}, and it now calls {system.name}, so nothing was "
        "sent. If that is another system, give its connection a `system`, such as `system: production`, and it gets "
        f"keys of its own. If it is the same system at a new address, hand the keys over: {move}"
    )
