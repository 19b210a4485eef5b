"""A step's pass over its table: first a check of every row, then the calls."""

import asyncio
from typing import cast

from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call_pipeline import CallPipeline
from chainstay.engine.row_scheduler import RowScheduler
from chainstay.engine.single_call import DIFFERS
from chainstay.engine.write_ledger import carry_over
from chainstay.errors import ChainstayError
from chainstay.flow.step import CallStep
from chainstay.json_values import dumps, is_list, kind_of
from chainstay.protocol.messages import Outcome, Report
from chainstay.protocol.record import Failure, Preview
from chainstay.storage import result_pages
from chainstay.storage.values import Table, serialise
from chainstay.templates.render import render


class TablePass:
    def __init__(self, work: BatchContext, caller: CallPipeline) -> None:
        self._work = work
        self._caller = caller
        self._step = cast(CallStep, work.step)
        self._blobs = work.runtime.blobs
        self._folder = work.journal.folder

    async def run(self) -> Report:
        source = await self._source()
        await asyncio.to_thread(lambda: source.starts)
        await self._finish_jobs()
        checked = await self._blobs.find(f"{self._folder}/checked")
        if checked is None:
            check = RowScheduler(self._work, self._caller, source, {}, checking=True)
            await check.run()
            preview = self._caller.preview.model_copy(
                update={"rows": len(source), "invalid": check.failures, "problems": check.problems}
            )
            if report := self._after_check(check, preview):
                return report
            await self._blobs.put(f"{self._folder}/checked", dumps(preview))
        else:
            preview = Preview.model_validate_json(checked)
        sweep = RowScheduler(self._work, self._caller, source, await result_pages.read_done(self._blobs, self._folder))
        await sweep.run()
        return await self._after_calls(sweep, source, preview)

    async def _source(self) -> Table:
        """Fixed by the first batch, so that every later one numbers the rows alike."""
        source = await result_pages.read_source(self._blobs, self._folder)
        if source is None:
            items = await asyncio.to_thread(render, self._step.for_each, self._work.scope)
            if not is_list(items):
                raise ChainstayError("template", f"`for_each` gave {kind_of(items)}, not a table or a list.")
            source = await self._work.values.table(self._work.runtime.secrets.clean(items, serialise(items)[0]))
            await carry_over(self._work, self._caller, self._step, source)
            await self._work.journal.flush()
            await self._blobs.put(f"{self._folder}/source", dumps([source.key, len(source)]), durable=True)
        return source

    async def _finish_jobs(self) -> None:
        finished = self._work.batch.finished
        for page in {job.page for job in finished}:
            entries = await self._work.journal.read(page)
            for job in finished:
                if job.page == page and entries[job.index]["state"] == "job":
                    await self._caller.outcomes.finish(entries[job.index], job)
                    self._work.journal.add(page, entries[job.index])
        await self._work.journal.flush()

    def _after_check(self, check: RowScheduler, preview: Preview) -> Report | None:
        if check.halt or (check.failure and not self._step.continue_on_error):
            error = check.halt or Failure(**cast(dict[str, str], check.failure))
            if not check.halt:
                count = f"{'At least ' * check.cut_short}{check.failures:,} of {preview.rows:,} rows"
                error.message = "\n  ".join([f"{count} cannot be sent, so none was.", *check.problems])
            return Report(outcome=Outcome(error=error, halt=True, preview=preview, rows=check.tally.counts))
        return self._unfinished(check) if check.cut_short or check.waits.all() or check.wake_at else None

    async def _after_calls(self, sweep: RowScheduler, source: Table, preview: Preview) -> Report:
        stopped = sweep.halt or (sweep.failure and not self._step.continue_on_error) or self._work.pulse.cancelled
        if self._caller.jobs or self._work.batch.busy or not (stopped or len(sweep.done) == len(source.pages)):
            return self._unfinished(sweep)
        total = sweep.tally
        outcome = Outcome(
            rows=total.counts,
            attempts=total.attempts,
            usage=total.usage,
            wrote=total.wrote,
            partial=total.partial,
            notes=[DIFFERS] if total.differs else [],
            preview=preview if self._work.batch.run.options.dry_run else None,
            halt=True,
        )
        if self._work.pulse.cancelled and len(sweep.done) < len(source.pages):
            unknown = total.counts.errors.get("outcome_unknown", 0)
            message = f"The run was stopped, leaving the outcome of {unknown:,} rows unknown."
            outcome.error = Failure(code="outcome_unknown" if unknown else "cancelled", message=message)
        elif sweep.halt or (total.error and not self._step.continue_on_error):
            outcome.error = sweep.halt or Failure(**cast(dict[str, str], total.error))
        else:
            done = [sweep.done[number] for number in sorted(sweep.done)]
            table = await asyncio.to_thread(result_pages.join_pages, self._work.values, source, done)
            counts = total.counts.model_dump(include={"succeeded", "failed", "skipped"})
            outcome.value = await self._work.values.pack({"rows": table, **counts})
        return Report(outcome=outcome)

    def _unfinished(self, sweep: RowScheduler) -> Report:
        """A person is asked only after a whole pass, so that the request covers every row that it will."""
        report = sweep.handed_back or Report()
        report.jobs = self._caller.jobs
        if not (sweep.cut_short or report.jobs or self._work.batch.busy):
            report.waits = sweep.waits.all()
            report.wake_in = max(0.001, sweep.wake_at - self._work.now()) if sweep.wake_at else 0
        return report
