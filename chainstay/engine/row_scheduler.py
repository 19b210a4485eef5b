"""Takes a table's rows through the call path, `concurrency` at a time, holding only the pages under way."""

import asyncio
import heapq
import time
from bisect import insort
from collections import deque
from dataclasses import dataclass
from typing import Any, cast

from chainstay.engine import waits
from chainstay.engine.batch_context import SLICE_SECONDS, BatchContext
from chainstay.engine.call import HandBackError
from chainstay.engine.call_pipeline import CallPipeline, Slot
from chainstay.engine.single_call import SHORT_WAIT
from chainstay.flow.step import CallStep
from chainstay.json_values import dumps, shorten
from chainstay.protocol.messages import Report
from chainstay.protocol.record import Failure, total_tokens
from chainstay.storage import result_pages
from chainstay.storage.journal import SETTLED, Entry
from chainstay.storage.values import Table

BREAKER = 50
"""This many `auth` or `connection` failures in a row mean that the fault is not the rows'."""
_MOST_BACKING_OFF = 256
_PROBLEMS_SHOWN = 10
_PROBLEMS_SOUGHT = 1000
_JOBS_PER_LANE = 4


@dataclass
class _OpenPage:
    items: list[Any]
    entries: list[Entry]
    left: int


class RowScheduler:
    def __init__(
        self,
        work: BatchContext,
        caller: CallPipeline,
        source: Table,
        done: dict[int, result_pages.DonePage],
        *,
        checking: bool = False,
    ) -> None:
        self._work = work
        self._caller = caller
        self._step = cast(CallStep, work.step)
        self._source = source
        self._checking = checking
        self._unopened = deque(number for number in range(len(source.pages)) if number not in done)
        self._open: dict[int, _OpenPage] = {}
        self._opening = asyncio.Lock()
        self._queue: deque[Slot] = deque()
        self._backing_off: list[tuple[float, int, Slot]] = []
        self._streak = 0
        self._first: Entry | None = None
        self.done = done
        self.tally = result_pages.Tally()
        for number in sorted(done):
            self.tally.add(done[number].tally)
        self._tokens = total_tokens(self.tally.usage)
        self.waits = waits.Waits(work.batch, table=True)
        self.wake_at = 0.0
        self.failures = 0
        self.failure: dict[str, Any] | None = None
        self._problems: list[tuple[int, str]] = []
        self.halt: Failure | None = None
        self.cut_short = False
        self.handed_back: Report | None = None
        counts = self.tally.counts
        self._progress = work.pulse.progress
        self._progress.update(
            phase="checking" if checking else "calling",
            total=len(source),
            done=counts.succeeded + counts.failed + counts.skipped,
            failed=counts.failed,
        )

    @property
    def problems(self) -> list[str]:
        return [f"row {row}: {shorten(message, 600)}" for row, message in self._problems]

    async def run(self) -> None:
        lanes = 1 if self._step.first_only else self._step.concurrency
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(lanes):
                    group.create_task(self._lane())
        except asyncio.CancelledError:
            self.cut_short = True  # The pass still reports, so that the record shows what the cancel left.
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        for page in self._open.values():
            self.tally.add(result_pages.tally(page.entries))

    async def _lane(self) -> None:
        while slot := await self._next():
            try:
                await self._advance(slot)
            except HandBackError as back:
                self.cut_short = True
                if back.report.waits or back.report.home:
                    self.handed_back = back.report
                return
            if self._place(slot):
                page = self._open[slot.page]
                page.left -= 1
                if not page.left:
                    await self._close(slot.page)

    async def _advance(self, slot: Slot) -> None:
        if self._first is not None and self._first is not slot.entry:
            return await self._caller.cover(slot, self._first, checking=self._checking)
        await self._caller.advance(slot, checking=self._checking)
        passed_over = slot.entry["state"] == "skipped" and "digest" not in slot.entry
        if self._step.first_only and not passed_over:
            self._first = slot.entry
        return None

    async def _next(self) -> Slot | None:
        while not self._should_stop():
            delay = self._backing_off[0][0] - self._work.now() if self._backing_off else 0
            if self._backing_off and delay <= 0:
                return heapq.heappop(self._backing_off)[2]
            room = 1 if self._step.first_only else _MOST_BACKING_OFF
            if len(self._backing_off) < room and (self._queue or self._unopened or self._opening.locked()):
                if self._queue:
                    return self._queue.popleft()
                await self._open_next()
            elif self._backing_off:
                await asyncio.sleep(min(delay, 0.2))
            else:
                break
        return None

    def _should_stop(self) -> bool:
        work = self._work
        if not (self._queue or self._unopened or self._backing_off):
            return not self._opening.locked()
        jobs = len(self._caller.jobs) + len(work.batch.busy)
        timed_out = not self._checking and time.monotonic() - work.began > SLICE_SECONDS
        if work.pulse.stopping or timed_out or (self._caller.jobs and jobs >= _JOBS_PER_LANE * self._step.concurrency):
            self.cut_short = True
        return self.cut_short

    async def _open_next(self) -> None:
        async with self._opening:
            if self._unopened and not self._queue:
                number = self._unopened.popleft()
                journal = self._work.journal
                items, entries = await result_pages.open_page(journal.blobs, journal.folder, self._source, number)
                self._open[number] = _OpenPage(items, entries, len(items))
                self._queue.extend(Slot(number, entry, item) for item, entry in zip(items, entries, strict=True))

    def _place(self, slot: Slot) -> bool:
        """Counts a row after its attempt. False if this pass comes back to it."""
        entry = slot.entry
        state = entry["state"]
        if state == "new" and (delay := entry.get("due", 0) - self._work.now()) > 0:
            if delay <= SHORT_WAIT:
                heapq.heappush(self._backing_off, (entry["due"], entry["i"], slot))
                return False
            self.wake_at = min(self.wake_at or entry["due"], entry["due"])
        elif state == "new" and not self._checking and "due" in entry:
            self._queue.appendleft(slot)  # It fell due just now.
            return False
        elif state in waits.KINDS:
            self.waits.add(entry)
        elif state == "failed":
            self._failed(entry)
        elif state == "ok":
            self._streak = 0
        if self._checking or state in SETTLED:
            self._progress["done"] += 1
        if "usage" in entry and not entry.get("kept"):
            self._tokens += total_tokens(entry["usage"])
            self.cut_short |= self._work.batch.tokens_left is not None and self._over_budget()
        return True

    def _over_budget(self) -> bool:
        if self._tokens > cast(int, self._work.batch.tokens_left):
            self.halt = Failure(code="too_large", message="The run has used more than its `max_total_tokens`.")
        return self.halt is not None

    def _failed(self, entry: Entry) -> None:
        self._progress["failed"] += 1
        if entry.get("kept") or entry.get("covered"):
            return  # It stopped an earlier attempt; now the other rows get their turn.
        error = entry["error"]
        self.failures += 1
        self.failure = self.failure or error
        insort(self._problems, (entry["i"] + 1, error["message"]))
        del self._problems[_PROBLEMS_SHOWN:]
        unreachable = error["code"] in ("auth", "connection")
        self._streak = self._streak + 1 if unreachable else 0
        if self._streak >= BREAKER:
            message = f"{BREAKER} rows in a row failed, so the rest were not tried. The last: {error['message']}"
            self.halt = Failure(code=error["code"], message=message)
        # The check goes on past a bad row, to report them together.
        enough = not self._checking or unreachable or self.failures >= _PROBLEMS_SOUGHT
        self.cut_short |= self.halt is not None or (enough and not self._step.continue_on_error)

    async def _close(self, number: int) -> None:
        work, page = self._work, self._open[number]
        finished = not self._checking and all(entry["state"] in SETTLED for entry in page.entries)
        # A page that stops the step stays open, so that the pass after a crash stops at it too.
        finished = finished and (self._step.continue_on_error or not self.failure)
        # A worker that wakes from a stall must not publish its view of a page that another has taken over.
        if finished and (work.pulse.fresh or await work.pulse.fence()):
            await work.journal.flush()
            done = await asyncio.to_thread(result_pages.write_page, work.values, self._step, page.items, page.entries)
            if not (self._step.first_only and len(self._source.pages) > 1 and self._holds_first(page)):
                await work.journal.blobs.put(f"{work.journal.folder}/done/{number:07}", dumps(done))
            self.done[number] = done
        self.tally.add(self.done[number].tally if number in self.done else result_pages.tally(page.entries))
        del self._open[number]

    def _holds_first(self, page: _OpenPage) -> bool:
        """Under `first_only`, every pass must come by the row that makes the call."""
        return any(entry is self._first for entry in page.entries)
