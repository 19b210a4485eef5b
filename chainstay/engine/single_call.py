"""A batch of one."""

import asyncio
import time
from typing import Any

from chainstay.engine import waits
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call_pipeline import CallPipeline, Slot
from chainstay.engine.resend_rules import inherit
from chainstay.protocol.messages import Outcome, Report, Value
from chainstay.protocol.record import Failure
from chainstay.storage.journal import SETTLED, Entry, generation_folder, read_page

SHORT_WAIT = 5.0
"""A longer back-off is left to one of the workflow's timers."""
_QUICK = 0.2
_MOST_EXCUSED = 1.5
DIFFERS = "A write that had succeeded was not sent again, although its inputs would now differ."


class SinglePass:
    def __init__(self, work: BatchContext, caller: CallPipeline) -> None:
        self._work = work
        self._caller = caller

    async def run(self) -> Report:
        work, caller = self._work, self._caller
        slot = Slot(0, await self._entry())
        entry = slot.entry
        for job in work.batch.finished:
            if entry["state"] == "job":
                await caller.outcomes.finish(entry, job)
                work.journal.add(0, entry)
        busy = time.process_time()
        try:
            await caller.advance(slot)
            while entry["state"] == "new" and (delay := entry["due"] - work.now()) <= SHORT_WAIT:
                await work.idle(delay)
                await caller.advance(slot)
        except asyncio.CancelledError:
            if entry["state"] not in SETTLED:
                raise
        finally:
            self._judge_speed(entry, time.process_time() - busy)
        if entry["state"] in SETTLED:
            return Report(outcome=self._outcome(entry))
        if entry["state"] in waits.KINDS:
            found = waits.Waits(work.batch, table=False)
            found.add(entry)
            return Report(waits=found.all())
        return Report(jobs=caller.jobs, wake_in=max(0, entry.get("due", 0) - work.now()))

    def _judge_speed(self, entry: Entry, busy: float) -> None:
        """Time spent on other work is not the call's, or load would push every call onto the costlier path."""
        work = self._work
        plain_read = entry["state"] == "ok" and not (entry.get("write") or entry.get("job") or work.batch.part)
        seconds = time.monotonic() - work.began if work.pulse.local else entry.get("seconds", 0)
        if plain_read and seconds < _QUICK + min(busy, _MOST_EXCUSED):
            work.recorded.quick.add(work.batch.step)
        else:
            work.recorded.quick.discard(work.batch.step)

    async def _entry(self) -> Entry:
        batch, blobs = self._work.batch, self._work.runtime.blobs
        for generation in reversed(range(batch.run.generation + 1)):
            if found := await read_page(blobs, generation_folder(batch.run, batch.unit, generation), 0, few=True):
                return found[0] if generation == batch.run.generation else inherit(found[0], 0, batch.run.options)
        return Entry(i=0, state="new")

    def _outcome(self, entry: Entry) -> Outcome:
        error: Any = entry.get("error") if entry["state"] == "failed" else None
        notes = [DIFFERS] if entry.get("differs") else []
        if entry["state"] == "skipped" and "error" in entry:
            notes.append("Its outcome is unknown, and it was skipped on request.")
        return Outcome(
            value=Value(**entry.get("value", {})),
            error=error and Failure(**error),
            skipped=entry["state"] == "skipped",
            partial=entry.get("partial", False),
            wrote=entry.get("write", False),
            attempts=entry.get("attempts", 0),
            seconds=entry.get("seconds", 0),
            usage={} if entry.get("kept") else entry.get("usage", {}),
            preview=self._caller.preview if entry.get("withheld") else None,
            notes=notes,
        )
