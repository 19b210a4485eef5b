"""Takes a table's rows through the call pipeline, `concurrency` at a time, holding only the pages under way."""

import asyncio
from bisect import insort
from collections import deque
from dataclasses import dataclass
from typing import Any, cast

from chainstay.engine import waits
from chainstay.engine.activity_errors import NOT_THE_CALLS_FAULT
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call_pipeline import CallPipeline
from chainstay.engine.due_rows import DueRows
from chainstay.engine.once import OtherSystemError
from chainstay.engine.table_row import Parked, TableRow
from chainstay.engine.task_lanes import TaskLanes
from chainstay.flow.step import CallStep
from chainstay.json_values import MISSING, dumps, shorten
from chainstay.protocol.batch import BatchResult
from chainstay.protocol.interrupts import BatchInterruptError
from chainstay.protocol.record import Failure, total_tokens
from chainstay.storage import result_pages
from chainstay.storage.entries import SETTLED, Entry
from chainstay.storage.values import Table

BREAKER = 50
"""This many `auth` or `connection` failures in a row mean that the fault is not the rows'."""
_SHORT_WAIT = 5.0
"""A longer wait is left to the workflow."""
_MOST_BACKING_OFF = 256
_MOST_PAGES_ASLEEP = 40
"""With more pages than this in memory, a row that sleeps is left to the next pass."""
_PROBLEMS_SHOWN = 10
_PROBLEMS_SOUGHT = 1000
_JOBS_PER_LANE = 4


@dataclass
class _OpenPage:
    """A page of the table whose rows are under way."""

    rows: list[TableRow]
    left: int


async def open_rows(shared: BatchContext, source: Table | None, number: int) -> list[TableRow]:
    """A page's rows, each with its entry."""
    items = [MISSING] if source is None else await asyncio.to_thread(source.page, number)
    page = await shared.journal.open(number)
    start = 0 if source is None else source.starts[number]
    rows = [TableRow(number, page.entry(index), item, torn=page.torn) for index, item in enumerate(items, start)]
    for index, inner in page.inner.items():
        rows[index - start].inner = inner
    return rows


class RowScheduler:
    """One pass over the rows that have not settled. With no table, it is over the one row of a single call."""

    def __init__(
        self,
        shared: BatchContext,
        pipeline: CallPipeline,
        source: Table | None,
        done: dict[int, result_pages.DonePage],
        *,
        checking: bool = False,
    ) -> None:
        self._shared = shared
        self._pipeline = pipeline
        self._step = cast(CallStep, shared.step)
        self._source = source
        self._checking = checking
        self._first_only = source is not None and self._step.first_only
        self._lanes = 1 if source is None or self._first_only else self._step.concurrency
        self._chunk = 0 if source is None else self._step.rows_per_call or 0
        self._filling = asyncio.Lock()
        self._unopened = deque(
            number for number in range(1 if source is None else len(source.pages)) if number not in done
        )
        self._open: dict[int, _OpenPage] = {}
        self._opening = asyncio.Lock()
        self._queue: deque[TableRow] = deque()
        self._due = DueRows(1 if self._first_only else _MOST_BACKING_OFF + self._lanes * self._chunk)
        self.tasks = TaskLanes(shared, self._lanes)
        self._streak = 0
        self._problems: list[tuple[int, str]] = []
        self._fault: BaseException | None = None
        self.first: Entry | None = None
        """The entry of the one call, for a single call or under `first_only`."""
        self.done = done
        self.tally = result_pages.Tally()
        for number in sorted(done):
            self.tally.add(done[number].tally)
        self._counts_tokens = source is not None and shared.top is shared
        if self._counts_tokens:
            shared.tokens_used = total_tokens(self.tally.usage) - total_tokens(shared.spent)
        self.waits = waits.Waits(shared.batch, table=source is not None)
        self.wake_at = 0.0
        self.listening = 0
        """How many rows wait for events."""
        self.first_event = ""
        self.failures = 0
        self.failure: dict[str, Any] | None = None
        """The first failure of this pass that keeps more rows from starting, unless the step continues on errors."""
        self.halt: Failure | None = None
        """A failure that is no single row's."""
        self.cut_short = False
        self.cancelled = False
        self.has_parked = shared.top is not shared
        self.interrupted: BatchResult | None = None
        counts = self.tally.counts
        self._progress = {} if source is None else shared.progress
        self._progress.update(
            phase="checking" if checking else "calling",
            total=len(source or ()),
            done=counts.succeeded + counts.failed - counts.failed_inside + counts.skipped,
            failed=counts.failed,
        )

    @property
    def problems(self) -> list[str]:
        return [f"row {row}: {shorten(message, 600)}" for row, message in self._problems]

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(self._lanes):
                    group.create_task(self._lane())
        except asyncio.CancelledError:
            # The pass still reports, so that the record shows what the cancel left.
            self.cut_short = self.cancelled = True
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if self._fault:
            raise self._fault
        for page in self._open.values():
            self.tally.add(result_pages.tally(row.entry for row in page.rows))
        if self._shared.key_freed:
            self._wake_by(self._shared.now())
        if self._counts_tokens and self._shared.is_over_budget:
            self.halt = Failure(code="too_large", message="The run has used more than its `max_total_tokens`.")

    async def count_unopened(self) -> None:
        """For a step that stops early: an earlier pass may have written, and used tokens, further on."""
        for number in self._unopened:
            if not (entries := (await self._shared.journal.open(number)).entries):
                break
            found = result_pages.tally(entries.values())
            self.tally.add(result_pages.Tally(wrote=found.wrote, usage=found.usage))

    async def _lane(self) -> None:
        """One of `concurrency` loops that each call a row at a time.

        Whatever stops one lane lets the calls of the others finish, or their writes would be left in doubt.
        """
        try:
            while await (self._call_chunk() if self._chunk and not self._checking else self._call_row()):
                pass
            return
        except BatchInterruptError as interrupt:
            self.interrupted = self.interrupted if interrupt.result == BatchResult() else interrupt.result
        except OtherSystemError as error:
            self.halt = Failure(code=error.code, message=error.message)
        except NOT_THE_CALLS_FAULT as error:
            self._fault = self._fault or error
        self.cut_short = True

    async def _call_row(self) -> bool:
        """Takes the next row through the call pipeline. False if there is none left for this lane."""
        if row := await self._take():
            await self._advance(row)
            await self._count(row)
        return row is not None

    async def _call_chunk(self) -> bool:
        """One lane at a time fills its chunk, so that a chunk's rows follow each other in the table."""
        chunk: list[TableRow] = []
        async with self._filling:
            while len(chunk) < self._chunk and (not chunk or self._has_row_at_hand()) and (row := await self._take()):
                if not chunk and row.entry["state"] in ("sending", "confirming") and row.entry["unsafe"]:
                    break  # `confirm` looks for it, which need not hold up the other lanes.
                await self._advance(row)
                await self._count(row) if not row.ready else chunk.append(row)
        if row and not chunk:
            await self._advance(row)
            await self._count(row)
        if chunk and not self.cut_short:
            await self._pipeline.send_chunk(chunk)
            for each in chunk:
                await self._count(each)
        return bool(row or chunk) and not self.cut_short

    def _has_row_at_hand(self) -> bool:
        is_due = self._due and self._due.first_due <= self._shared.now()
        return bool(is_due or ((self._queue or self._unopened) and self._due.has_room))

    async def _count(self, row: TableRow) -> None:
        if self._place(row):
            page = self._open[row.page]
            page.left -= 1
            if not page.left:
                await self._close(row.page)

    async def _advance(self, row: TableRow) -> None:
        if self._source is None:
            self.first = row.entry
        if self.first is not None and self.first is not row.entry:
            return await self._pipeline.cover(row, self.first, checking=self._checking)
        await self._pipeline.advance(row, checking=self._checking)
        passed_over = row.entry["state"] == "skipped" and "digest" not in row.entry
        if self._first_only and not passed_over:
            self.first = row.entry
        return None

    async def _take(self) -> TableRow | None:
        """Tasks are followed to their end even when no more rows may start, like any call that is under way."""
        tasks, queue = self.tasks, self._queue
        while not (self._fault or self.interrupted):
            if row := tasks.take_due():
                return row
            if queue and queue[0].entry["state"] == "working":
                return queue.popleft()
            if tasks.has_room:
                if row := await self._next():
                    return row
            elif queue and not self.cut_short and not tasks.needs_room(queue[0].entry):
                return queue.popleft()
            elif self._unopened and not (queue or self.cut_short):
                await self._open_next()
                continue
            if not await tasks.rest(person_waits=bool(self.waits)):
                break
        return None

    async def _next(self) -> TableRow | None:
        due, shared = self._due, self._shared
        while not self._should_stop():
            if self._queue and not due:
                return self._queue.popleft()
            may_start = due.has_room and bool(self._queue or self._unopened or self._opening.locked())
            if due and not may_start and self._would_hold_others():
                self._wake_by(due.first_due)
                break
            if due and (row := due.take(shared.now(), new_row_waits=may_start)):
                return row
            if may_start and self._queue:
                return self._queue.popleft()
            if may_start:
                await self._open_next()
            elif due:
                await shared.idle(due.first_due - shared.now())
            else:
                break
        return None

    def _would_hold_others(self) -> bool:
        """Whether to end the pass rather than come back to a row.

        A job may poll for hours, and other rows' decisions, events and timers are only acted on between passes.
        """
        shared, due = self._shared, self._due.first_due
        if not self.has_parked or self._queue or self._unopened or (due <= shared.now() and not self._due.asleep):
            return False
        is_awaited = self.waits or self.listening or shared.key_freed or shared.top is not shared
        return bool(is_awaited or 0 < self.wake_at < due)

    def _wake_by(self, due: float | None) -> None:
        self.wake_at = min(filter(None, (self.wake_at, due)), default=0)

    def _should_stop(self) -> bool:
        shared = self._shared
        if not (self._queue or self._unopened or self._due):
            return not self._opening.locked()
        jobs = len(self._pipeline.dispatch.jobs) + len(shared.batch.busy)
        over = shared.stopping if self._checking else shared.is_over
        if over or (self._pipeline.dispatch.jobs and jobs >= _JOBS_PER_LANE * self._lanes):
            self.cut_short = True
        return self.cut_short

    async def _open_next(self) -> None:
        async with self._opening:
            if self._unopened and not self._queue:
                number = self._unopened.popleft()
                rows = await open_rows(self._shared, self._source, number)
                self._open[number] = _OpenPage(rows, len(rows))
                if self._counts_tokens:  # The calls inside these jobs count what they use from here on.
                    begun = (row.entry for row in rows if row.entry.get("inline") and not row.entry.get("kept"))
                    self._shared.tokens_used += sum(total_tokens(entry.get("usage", {})) for entry in begun)
                self._queue.extend(sorted(rows, key=lambda row: row.entry["state"] != "working"))

    def _place(self, row: TableRow) -> bool:
        """Counts a row after its attempt. False if this pass comes back to it."""
        entry = row.entry
        state = entry["state"]
        if row.parked:
            return self._park(row, row.parked)
        if state == "working" and not self._checking:
            self.tasks.add(row)
            return False
        if self._is_unfinished(entry):
            # Temporal makes a single call's next attempt, so that its history shows each one.
            if self._comes_back(row, may=not (self._source is None and self._pipeline.rules.retrying)):
                return False
        elif state == "listening":
            self.listening += 1
            self.first_event = self.first_event or entry["event"]
            self._wake_by(entry["deadline"])
        elif state in waits.KINDS:
            self.waits.add(entry)
        elif state == "failed":
            self._failed(entry)
        elif state == "ok":
            self._streak = 0
        if state in SETTLED:
            row.inner = {}
        if self._checking or state in SETTLED:
            self._progress["done"] += 1
        if "usage" in entry and self._counts_tokens and not (entry.get("kept") or entry.get("inline")):
            self._shared.tokens_used += total_tokens(entry["usage"])
            self.cut_short |= self._shared.is_over_budget
        return True

    def _comes_back(self, row: TableRow, *, may: bool = True) -> bool:
        """Whether this pass takes the row again when it is due. If not, the next one does."""
        due = row.entry.get("due", 0)
        self.has_parked |= "inline" in row.entry
        is_crowded = row.entry.get("asleep") and len(self._open) > _MOST_PAGES_ASLEEP
        if may and due - self._shared.now() <= _SHORT_WAIT and not is_crowded:
            self._due.add(row)
            return True
        self._wake_by(due)
        return False

    def _park(self, row: TableRow, parked: Parked) -> bool:
        row.parked, self.has_parked = None, True
        if parked.is_timed and parked.has_task:
            row.entry["due"] = parked.due
            self.tasks.add(row)
            return False
        if parked.is_timed:
            return not self._comes_back(row)
        self._shared.extend_slice()  # Each pass walks these rows again, and must also get beyond them.
        for entry in parked.entries:
            self.waits.add(entry)
        self.waits.nested += parked.waits
        self.listening += bool(parked.event)
        self.first_event = self.first_event or parked.event
        self._wake_by(parked.due)
        return True

    def _is_unfinished(self, entry: Entry) -> bool:
        """Whether the row wants another attempt in a pass of this kind."""
        if self._checking:
            return entry["state"] == "new" and entry.get("due", 0) > self._shared.now()
        return entry["state"] == "confirming" or (entry["state"] == "new" and "due" in entry)

    def _failed(self, entry: Entry) -> None:
        self._progress["failed"] += 1
        # A failure that a retry kept, or that a person chose for this row alone, must not stop the other rows.
        if entry.get("kept") or entry.get("covered") or entry.get("decision", {}).get("only"):
            return
        error = entry["error"]
        self.failures += 1
        self.failure = self.failure or error
        insort(self._problems, (entry["i"] + 1, error["message"]))
        del self._problems[_PROBLEMS_SHOWN:]
        if self._checking and "column" in error.get("details", ()) and error["code"] != "tool_error":
            self.halt = Failure(**error)  # The whole column can be read in two ways, so it is refused once.
        if self._shared.batch.run.is_stopped_by(error.get("details")):
            self.halt = Failure(**error)
        unreachable = error["code"] in ("auth", "connection")
        self._streak = self._streak + 1 if unreachable else 0
        if self._streak == BREAKER * (self._chunk or 1):
            message = f"{self._streak:,} rows in a row failed, so the rest were not tried. The last: {error['message']}"
            self.halt = Failure(code=error["code"], message=message)
        # The check goes on past a bad row, to report them together.
        enough = not self._checking or unreachable or self.failures >= _PROBLEMS_SOUGHT
        self.cut_short |= self.halt is not None or (enough and not self._step.continue_on_error)

    async def _close(self, number: int) -> None:
        shared, entries = self._shared, [row.entry for row in self._open[number].rows]
        finished = self._source is not None and not self._checking and all(each["state"] in SETTLED for each in entries)
        # A page that stops the step stays open, so that the pass after a crash stops at it too.
        if finished and not self.halt and (self._step.continue_on_error or not self.failure):
            await shared.journal.commit()
            items = [row.item for row in self._open[number].rows]
            done = await asyncio.to_thread(result_pages.write_page, shared.values, self._step, items, entries)
            done.length = shared.journal.length(number)
            # Under `first_only`, every pass must come by the row that makes the call.
            if not any(entry is self.first for entry in entries):
                await shared.journal.create(f"done/{number:07}", dumps(done))
                shared.journal.page_done(number)
            self.done[number] = done
        self.tally.add(self.done[number].tally if number in self.done else result_pages.tally(entries))
        del self._open[number]
