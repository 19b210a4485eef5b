"""Drives one unit of calls to its outcome: batch after batch, with the waits and jobs between them."""

import asyncio
from dataclasses import replace
from itertools import count

from temporalio import workflow

from chainstay.protocol import names
from chainstay.protocol.batch import Batch, BatchResult, Job, Outcome, Paused
from chainstay.protocol.state import Progress
from chainstay.walk.flow_run import StoppedError
from chainstay.walk.jobs import RUNNERS
from chainstay.walk.units import Unit
from chainstay.workflows.batches import schedule_batch
from chainstay.workflows.children import run_flow
from chainstay.workflows.decisions import Decisions
from chainstay.workflows.run_state import RunState

_LOST = "The worker that held the run's MCP sessions stopped, so the run went on with new ones."
_DAY = 86_400.0


class StepDriver:
    """Gives each batch what it asks for: a decision, a timer, the end of a pause, or jobs such as a sub-flow."""

    def __init__(self, run: RunState, decisions: Decisions) -> None:
        self.run = run
        self._decisions = decisions

    async def settle(self, unit: Unit) -> Outcome:
        """Gives the same outcome again, with no call, until the unit is forgotten."""
        state = self.run.state
        progress = state.units.setdefault(unit.key, Progress())
        if progress.outcome is None:
            working: dict[str, asyncio.Task[None]] = {}
            try:
                progress.outcome = await self._drive(unit, progress, working)
            except Exception as error:
                self.run.fault(error, unit.step.id)
                await asyncio.gather(*working.values(), return_exceptions=True)
                raise StoppedError from None
            state.wrote |= progress.outcome.wrote
            if not (state.usage_carried and progress.outcome.age is not None):
                self.run.spend(unit.step.id, progress.outcome.usage)
        return progress.outcome

    async def _drive(self, unit: Unit, progress: Progress, working: dict[str, asyncio.Task[None]]) -> Outcome:
        run, state = self.run, self.run.state
        last = BatchResult()
        while True:
            await self._work_jobs(unit, progress, working)
            batch, unpauses, events = self._batch(unit, progress), run.unpauses, run.events_come
            last = await schedule_batch(run, unit, batch, last)
            told = {job.key for job in batch.finished if last.took_jobs}
            progress.jobs = [job for job in progress.jobs if job.key not in told] + last.jobs
            progress.mark = progress.mark.merged(last.mark)
            if last.mark.newest not in (None, batch.mark.newest) or not state.witness:
                state.witness = last.mark.newest
            if last.quick is not None and not unit.part and last.quick != (unit.step.id in state.quick):
                state.quick = sorted(set(state.quick) ^ {unit.step.id})
            if last.spent and last.spent != progress.spent:
                run.spend(unit.step.id, {name: n - progress.spent.get(name, 0) for name, n in last.spent.items()})
                progress.spent = last.spent
            self._follow_sessions(unit, batch, last)
            if not (unit.part or unit.in_round) and state.steps[unit.step.id].progress != last.progress:
                state.steps[unit.step.id].progress = last.progress
                run.changed.add(unit.step.id)
            if last.outcome:
                self._decisions.withdraw(unit)
                return last.outcome
            if last.waits:
                progress.asked = run.number()
                seen = events if last.listening else None
                progress.decisions |= await self._decisions.ask(unit, last.waits, last.wake_in or None, seen)
            elif last.paused and not progress.jobs:
                await self._wait_out(unit, last.paused, unpauses)
            elif last.listening:
                await self._listen(events, last.wake_in)
            elif last.wake_in:
                await run.pause(last.wake_in)

    async def _work_jobs(self, unit: Unit, progress: Progress, working: dict[str, asyncio.Task[None]]) -> None:
        """Runs the unit's jobs, `concurrency` at a time. Returns when all have started and at least one has ended."""
        while progress.jobs:
            if any(job.outcome and job.outcome.error for job in progress.jobs) and not unit.step.continue_on_error:
                progress.jobs = [job for job in progress.jobs if job.started]
            for job in sorted(progress.jobs, key=lambda job: not job.started):
                if job.outcome is None and job.key not in working and len(working) < unit.step.concurrency:
                    job.started = True
                    working[job.key] = asyncio.create_task(self._run_job(unit, job))
            if all(job.started for job in progress.jobs) and any(job.outcome for job in progress.jobs):
                return
            await self.run.until(lambda: any(task.done() for task in working.values()))
            for key in [key for key, task in working.items() if task.done()]:
                working.pop(key).result()

    async def _run_job(self, unit: Unit, job: Job) -> None:
        key = f"{unit.key}/{job.key}"
        row = job.index + 1 if unit.is_table else unit.row
        inner = replace(unit, key=key, scope=unit.scope | job.scope, row=row)
        if job.run:
            inner = replace(inner, run=job.run, shared_from=len(key))
        is_child = job.kind == "flow"
        job.outcome = await (run_flow(self.run, inner, job) if is_child else RUNNERS[job.kind](self, inner, job))
        job.scope, job.data, job.run = {}, {}, None
        self.run.forget(key)

    def _batch(self, unit: Unit, progress: Progress) -> Batch:
        state = self.run.state
        return Batch(
            run=unit.run or state.run,
            step=unit.step.id,
            part=unit.part,
            unit=unit.journal_name,
            now=workflow.time(),
            scope=unit.scope,
            in_round=unit.in_round,
            in_row=unit.row is not None,
            asked=progress.asked,
            decisions=progress.decisions,
            finished=[job for job in progress.jobs if job.outcome],
            busy=[job.key for job in progress.jobs if not job.outcome],
            fail_unknown=unit.step.fail_unknown,
            tokens_left=self.run.tokens_left,
            spent=progress.spent,
            mark=progress.mark,
            witness=state.witness,
            session_worker=state.session_worker,
            lost_workers=state.lost_workers,
        )

    def _follow_sessions(self, unit: Unit, batch: Batch, result: BatchResult) -> None:
        state = self.run.state
        if result.worker_left and batch.session_worker and state.session_worker == batch.session_worker:
            state.session_worker = None
            state.lost_workers.append(batch.session_worker)
            self.run.note(unit.step.id, _LOST)
        elif not result.worker_left and result.session_worker != batch.session_worker:
            state.session_worker = state.session_worker or result.session_worker

    async def _listen(self, seen: int, deadline_in: float) -> None:
        """In case a signal misses the run, it also looks for itself once a day."""
        run = self.run
        await run.until(lambda: run.events_come != seen, min(deadline_in or _DAY, _DAY))
        await run.until(lambda: not run.events_unstored)

    async def _wait_out(self, unit: Unit, paused: Paused, unpauses: int) -> None:
        """`unpause` sends a signal. In case that misses the run, the run also looks for itself, ever less often."""
        run, step = self.run, self.run.state.steps[unit.step.id]
        step.progress = {"paused": paused.connection}
        run.changed.add(unit.step.id)
        try:
            for number in count():
                await run.until(lambda: run.unpauses != unpauses, min(4 ** min(number, 10), _DAY))  # noqa: B023
                unpauses = run.unpauses
                if not await run.local(
                    names.CHECK_PAUSE, paused, bool, f"{unit.step.id}: is {paused.connection} paused?"
                ):
                    return
        finally:
            step.progress = None
            run.changed.add(unit.step.id)
