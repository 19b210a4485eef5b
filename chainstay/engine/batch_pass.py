"""One batch's work: take in the jobs that have ended, check a table's rows, make the calls, and say what came of it."""

import asyncio
import math
import time
from typing import cast

from chainstay.engine import once
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call_pipeline import CallPipeline
from chainstay.engine.carry_over import carry_over
from chainstay.engine.row_scheduler import RowScheduler, open_rows
from chainstay.errors import ChainstayError
from chainstay.flow import rows
from chainstay.flow.step import CallStep
from chainstay.json_values import digest, dumps, is_list, kind_of
from chainstay.protocol.batch import BatchResult, Outcome
from chainstay.protocol.interrupts import BatchInterruptError
from chainstay.protocol.messages import Value
from chainstay.protocol.record import Counts, Failure, Preview, add_counts
from chainstay.storage import result_pages
from chainstay.storage.entries import SETTLED, Entry
from chainstay.storage.journal import check_done
from chainstay.storage.values import Table
from chainstay.templates.render import render
from chainstay.words import counted

_QUICK = 0.2
_MOST_EXCUSED = 1.5


class BatchPass:
    """A single call goes the same way as a table's rows. Only its outcome has another shape."""

    def __init__(self, shared: BatchContext, pipeline: CallPipeline) -> None:
        self._shared = shared
        self._pipeline = pipeline
        self._step = cast(CallStep, shared.step)
        self._journal = shared.journal
        self._blobs = shared.runtime.blobs
        self.took_jobs = False
        self.has_tasks = False
        self.has_doubt = False
        """A row's write is in doubt, or may become so unless the table goes on."""

    async def attempt(self) -> BatchResult:
        """As `run`, with what ends it early as its result."""
        try:
            return await (self._cancel_tasks() if self._shared.top.cancels_tasks else self.run())
        except (BatchInterruptError, ChainstayError) as error:
            return self.ended_by(error)

    def ended_by(self, error: BatchInterruptError | ChainstayError) -> BatchResult:
        if isinstance(error, BatchInterruptError):
            return error.result
        failure = Failure(code=error.code, message=self._shared.secrets.redact(error.message))
        return BatchResult(outcome=Outcome(error=failure))

    async def _cancel_tasks(self) -> BatchResult:
        """For a run that has been cancelled between two polls."""
        source = await result_pages.read_source(self._blobs, self._journal.folder)
        done = await result_pages.read_done(self._blobs, self._journal.folder)
        for page in range(len(source.table.pages) if source else 1):
            if page not in done:
                rows = await open_rows(self._shared, source.table if source else None, page)
                running = [row for row in rows if "task" in row.entry and row.entry["state"] != "failed"]
                jobs = [row for row in rows if row.entry["state"] == "job" and row.entry.get("inline")]
                await asyncio.gather(*map(self._pipeline.cancel_task, running), *map(self._pipeline.advance, jobs))
                if not any("key" in row.entry for row in rows):  # No call has come this far.
                    break
        return BatchResult()

    async def run(self) -> BatchResult:
        busy = time.process_time()
        source = await self._source()
        await self._end_jobs(source)
        preview, done = self._pipeline.gate.preview, {}
        if source is not None:
            if isinstance(checked := await self._check(source), BatchResult):
                return checked
            preview, done = checked, await result_pages.read_done(self._blobs, self._journal.folder)
            check_done(self._blobs, self._journal.mark, done)
            self._journal.mark.done = len(done)
        scheduler = RowScheduler(self._shared, self._pipeline, source, done)
        await scheduler.run()
        self.has_tasks = bool(scheduler.tasks)
        self.has_doubt = scheduler.tally.in_doubt
        outcome = (
            self._single_outcome(scheduler) if source is None else await self._table_outcome(scheduler, source, preview)
        )
        result = BatchResult(outcome=outcome) if outcome else self._unfinished(scheduler)
        if source is None and self._pipeline.dispatch.quick is not None and result.quick is None and not result.jobs:
            result.quick = self._was_quick(outcome, time.process_time() - busy)
        return result

    async def _source(self) -> Table | None:
        """The rows, fixed by the first batch so that every later one numbers them alike. A single call has none."""
        shared, batch = self._shared, self._shared.batch
        if not shared.table:
            if batch.run.generation and not (await self._journal.open(0)).entries:
                await carry_over(shared, self._pipeline, None, "")
            return None
        while (found := await result_pages.read_source(self._blobs, self._journal.folder)) is None:
            items = await asyncio.to_thread(render, self._step.for_each, shared.scope)
            if not is_list(items):
                raise ChainstayError("template", f"`for_each` gave {kind_of(items)}, not a table or a list.")
            if shared.secrets.named_in(self._step.for_each):
                raise ChainstayError("blocked", "Rows are recorded, so write a credential's ${NAME} where it is used.")
            source = await shared.values.table(items)
            await asyncio.to_thread(getattr, source, "starts")
            inputs = digest(dumps([source.key, shared.recorded.fingerprint(batch.step), batch.scope]))
            all_found = not batch.run.generation or await carry_over(shared, self._pipeline, source, inputs)
            await self._journal.create("source", dumps([source.key, len(source), inputs if all_found else None]))
        return found.table

    async def _end_jobs(self, source: Table | None) -> None:
        finished = self._shared.batch.finished
        for page in {job.page for job in finished}:
            by_index = {row.entry["i"]: row for row in await open_rows(self._shared, source, page)}
            for job in finished:
                if job.page == page and by_index[job.index].entry["state"] == "job":
                    await self._pipeline.end_job(by_index[job.index], job)
        await self._journal.commit()
        self.took_jobs = True

    async def _check(self, source: Table) -> Preview | BatchResult:
        """Prepares and gates every row before any is sent. Gives what it found, or else why the step cannot go on."""
        if known := await self._blobs.load_if_there(f"{self._journal.folder}/checked", Preview.model_validate_json):
            return known
        check = RowScheduler(self._shared, self._pipeline, source, {}, checking=True)
        await check.run()
        preview = self._pipeline.gate.preview.model_copy(
            update={"rows": len(source), "invalid": check.failures, "problems": check.problems}
        )
        if check.halt or (check.failure and not self._step.continue_on_error):
            error = check.halt or Failure(**cast(dict[str, str], check.failure))
            if not check.halt:
                count = f"{'At least ' * check.cut_short}{check.failures:,} of {preview.rows:,} rows"
                error.message = "\n  ".join([f"{count} cannot be sent, so none was.", *check.problems])
            return BatchResult(outcome=Outcome(error=error, halt=True, preview=preview, rows=check.tally.counts))
        # Rows that a person has approved by number go ahead of those that still wait. A doubt holds up no other row.
        by_number = any(decision.only is not None for decision in self._shared.batch.decisions.values())
        unapproved = any(wait.kind == "approval" for wait in check.waits.all()) and not by_number
        if check.cut_short or unapproved or check.wake_at:
            return self._unfinished(check)
        await self._journal.create("checked", dumps(preview))
        return preview

    def _single_outcome(self, scheduler: RowScheduler) -> Outcome | None:
        entry = scheduler.first
        if scheduler.halt:
            return Outcome(error=scheduler.halt, halt=True, usage=scheduler.tally.usage, wrote=scheduler.tally.wrote)
        if entry is None or entry["state"] not in SETTLED:
            return None
        outcome = outcome_of(entry, self._pipeline.gate.preview)
        outcome.age = None if self._journal.has_added else _age(entry)
        return outcome

    async def _table_outcome(self, scheduler: RowScheduler, source: Table, preview: Preview) -> Outcome | None:
        shared, total = self._shared, scheduler.tally
        cancelled, counts = shared.heartbeat.cancelled or scheduler.cancelled, total.counts
        stopped = scheduler.halt or (scheduler.failure and not self._step.continue_on_error) or cancelled
        if scheduler.tasks and not cancelled:
            return None
        if (
            self._pipeline.dispatch.jobs
            or shared.batch.busy
            or not (stopped or len(scheduler.done) == len(source.pages))
        ):
            return None
        if len(scheduler.done) < len(source.pages):
            await scheduler.count_unopened()
            # If only this attempt is ending, the next one takes the jobs up.
            if (scheduler.has_parked or shared.recorded.inside(self._step)) and not shared.stopping:
                await once.abandon(self._blobs, once.table_marker(shared))
        done = [scheduler.done[number] for number in sorted(scheduler.done)]
        diverted = sum((rows.Diverted(dict(page.diverted)) for page in done), rows.Diverted())
        if shared.top is shared and shared.inner_preview.calls:
            preview = shared.inner_preview.model_copy(
                update=preview.model_dump(include={"rows", "invalid", "problems"})
            )
        if (size := self._step.rows_per_call) and shared.batch.run.options.dry_run and preview.calls:
            calls = counted(math.ceil(preview.calls / size), "call")
            shared.notes[f"Each row is shown as if it were sent alone. They would go in {calls}."] = None
        outcome = Outcome(
            rows=counts,
            attempts=total.attempts,
            age=None if self._journal.has_added else 0,
            usage=add_counts(total.usage, {name: -count for name, count in shared.spent.items()}),
            wrote=total.wrote,
            partial=total.partial,
            notes=[*_notes(total.differs, total.wrote, total.confirmed), *rows.diversion_notes(diverted)],
            preview=preview if shared.batch.run.options.dry_run else None,
            halt=True,
        )
        if cancelled and len(done) < len(source.pages):
            unknown = counts.errors.get("outcome_unknown", 0)
            message = f"The run was stopped, leaving the outcome of {unknown:,} rows unknown."
            outcome.error = Failure(code="outcome_unknown" if unknown else "cancelled", message=message)
        elif scheduler.halt or (total.error and not self._step.continue_on_error):
            outcome.error = scheduler.halt or Failure(**cast(dict[str, str], total.error))
        else:
            table = await asyncio.to_thread(result_pages.join_pages, shared.values, source, done)
            shown = {"succeeded", "failed", "skipped", *["remembered"] * bool(self._step.once)}
            outcome.value = await shared.values.pack({"rows": table, **counts.model_dump(include=shown)})
        return outcome

    def _unfinished(self, scheduler: RowScheduler) -> BatchResult:
        """A person is asked only after a whole pass, so that the request covers every row that it will."""
        result = scheduler.interrupted or BatchResult()
        result.jobs = self._pipeline.dispatch.jobs
        if self._shared.table and (
            result.jobs or self._shared.batch.busy or scheduler.listening or scheduler.has_parked
        ):
            result.progress = self._shared.rows_progress()
        if not (scheduler.cut_short or result.jobs or self._shared.batch.busy):
            result.waits, result.listening = scheduler.waits.all(), bool(scheduler.listening)
            result.spent = scheduler.tally.usage if scheduler.has_parked else {}
            if result.listening:
                event = self._shared.secrets.redact(scheduler.first_event)
                result.progress = (result.progress or {}) | {"event": event, "listening": scheduler.listening}
            result.wake_in = max(0.001, scheduler.wake_at - self._shared.now()) if scheduler.wake_at else 0
            result.retrying = None if self._shared.table or not result.wake_in else self._pipeline.rules.retrying
        if scheduler.tasks.wake_at and not scheduler.interrupted:
            result.wake_in = min(result.wake_in or math.inf, max(0.001, scheduler.tasks.wake_at - self._shared.now()))
        return result

    def _was_quick(self, outcome: Outcome | None, busy: float) -> bool:
        """Time spent on other work is not the call's, or load would push every call onto the costlier path."""
        shared = self._shared
        answered = outcome is not None and outcome.error is None and outcome.seconds < _QUICK + min(busy, _MOST_EXCUSED)
        quick = bool(answered and self._pipeline.dispatch.quick and not shared.batch.part)
        (shared.recorded.quick.add if quick else shared.recorded.quick.discard)(shared.batch.step)
        return quick


def outcome_of(entry: Entry, preview: Preview) -> Outcome:
    """The outcome of a step without `for_each`, from the entry of its one call."""
    state, wrote = entry["state"], entry.get("write", False)
    notes = _notes(entry.get("differs", False), wrote, "confirmed" in entry)
    if state == "skipped" and "error" in entry:
        notes.append("Its outcome is unknown, and it was skipped on request.")
    if state == "ok" and "remembered" in entry:
        notes.append("Its `once` key had succeeded before, so no call was made.")
    return Outcome(
        value=Value(**entry.get("value", {})),
        error=Failure(**entry["error"]) if state == "failed" else None,
        skipped=state == "skipped",
        partial=entry.get("partial", False),
        wrote=wrote,
        attempts=entry.get("attempts", 0),
        seconds=entry.get("seconds", 0),
        usage={} if entry.get("kept") else entry.get("usage", {}),
        rows=Counts(**entry["inner_rows"]) if "inner_rows" in entry else None,
        preview=preview if entry.get("withheld") else None,
        notes=notes,
    )


def _notes(differs: bool, wrote: bool, confirmed: int) -> list[str]:
    notes = []
    if differs and wrote:
        notes.append("A write that had succeeded was not sent again, although its inputs would now differ.")
    elif differs:
        notes.append("A finished prompt was kept, although it would now differ. `retry --from` asks it again.")
    if confirmed:
        writes = counted(confirmed, "write")
        notes.append(f"`confirm` found {writes} whose answer was lost, and its answer stands in as the result.")
    return notes


def _age(entry: Entry) -> float:
    return max(0.0, time.time() - entry["at"] - entry.get("seconds", 0)) if "at" in entry else 0.0
