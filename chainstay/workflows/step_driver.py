"""Drives one unit of calls to its outcome: batch after batch, with the waits and jobs between them."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError
from temporalio.exceptions import TimeoutError as TemporalTimeoutError

from chainstay.protocol.messages import HEARTBEAT_SECONDS, Batch, Job, Outcome, Planned, Progress, Report, Value
from chainstay.workflows.decisions import Decisions
from chainstay.workflows.run_state import ACTIVITY_ERRORS, RETRY_POLICY, RunState, StoppedError, failure_of

_NO_LIMIT = timedelta(days=3650)
HOME_PATIENCE = timedelta(seconds=3)
"""A worker that holds a run's sessions and takes no task for this long is taken to be gone."""
_LOST = "The worker that held the run's MCP sessions stopped, so the run went on with new ones."


@dataclass(frozen=True)
class Unit:
    """The calls of a step, or of one round or turn of it. `key` is its place in the state and in the journal."""

    step: Planned
    key: str
    scope: dict[str, Value] = field(default_factory=dict)
    part: str | None = None
    activity: str | None = None
    """By default the step's."""
    title: str | None = None
    in_round: bool = False
    then: tuple[Planned, ...] = ()
    """The steps that may share its local activity."""


JobRunner = Callable[["StepDriver", Unit, Job], Awaitable[Outcome]]


class StepDriver:
    def __init__(self, run: RunState, people: Decisions, runners: dict[str, JobRunner]) -> None:
        self.run = run
        self.people = people
        self._runners = runners

    async def settle(self, unit: Unit) -> Outcome:
        """Gives the same outcome again, with no call, until the unit is forgotten."""
        progress = self.run.state.units.setdefault(unit.key, Progress())
        if progress.outcome is None:
            working: dict[str, asyncio.Task[None]] = {}
            try:
                progress.outcome = await self._drive(unit, progress, working)
            except (*ACTIVITY_ERRORS, StoppedError) as error:
                self.run.stop(failure_of(error, unit.step.id))
                await asyncio.gather(*working.values(), return_exceptions=True)
                raise StoppedError from None
            self.run.state.wrote |= progress.outcome.wrote
            self.run.spend(unit.step.id, progress.outcome.usage)
        return progress.outcome

    async def _drive(self, unit: Unit, progress: Progress, working: dict[str, asyncio.Task[None]]) -> Outcome:
        single = not unit.part and (unit.in_round or not unit.step.table)
        # A local activity holds up the other branches' commands, so a call tries one only when it runs alone.
        local = single and (unit.step.instant or self.run.running_steps == 1)
        while True:
            await self._work_jobs(unit, progress, working)
            batch = self._batch(unit, progress)
            report = await (self._local(unit, batch) if local else self._remote(unit, batch))
            heard = not report.declined
            local = local and heard and bool(report.jobs or report.waits)
            told = {job.key for job in batch.finished if heard}
            progress.jobs = [job for job in progress.jobs if job.key not in told] + report.jobs
            if report.leaving:
                self._lose_home(unit, batch)
            self.run.state.home = self.run.state.home or report.home
            if report.outcome:
                return report.outcome
            if report.waits:
                progress.asked = self.run.number()
                progress.decisions |= await self.people.ask(report.waits, report.wake_in or None)
            elif report.wake_in:
                await self.run.until(lambda: False, report.wake_in)

    async def _work_jobs(self, unit: Unit, progress: Progress, working: dict[str, asyncio.Task[None]]) -> None:
        """Runs the unit's jobs, `concurrency` at a time, until the next batch has something to hear."""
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
        inner = Unit(unit.step, f"{unit.key}/{job.key}", unit.scope | job.scope, unit.part, unit.activity, unit.title)
        job.outcome = await self._runners[job.kind](self, inner, job)
        job.scope, job.data = {}, {}
        self.run.forget(inner.key)

    def _batch(self, unit: Unit, progress: Progress) -> Batch:
        state, step = self.run.state, unit.step
        return Batch(
            run=state.run,
            step=step.id,
            part=unit.part,
            unit=unit.key,
            number=self.run.number(),
            now=workflow.time(),
            scope=unit.scope,
            in_round=unit.in_round,
            asked=progress.asked,
            decisions=progress.decisions,
            finished=[job for job in progress.jobs if job.outcome],
            busy=[job.key for job in progress.jobs if not job.outcome],
            fail_unknown=step.fail_unknown,
            tokens_left=self.run.tokens_left,
            home=state.home,
            lost_homes=state.lost_homes,
        )

    async def _local(self, unit: Unit, batch: Batch) -> Report:
        title = unit.title or unit.step.title
        if unit.then and not unit.step.instant and not batch.finished:
            batch.then = {step.id: self.run.state.scope(step.reads) for step in unit.then}
            title = f"{title}, and while they are quick: {', '.join(step.title for step in unit.then)}"[:300]
        report = await self.run.local(unit.activity or unit.step.activity, batch, Report, title)
        self.run.state.units |= {name: Progress(outcome=outcome) for name, outcome in report.then.items()}
        return report

    async def _remote(self, unit: Unit, batch: Batch) -> Report:
        queue = home_queue(batch.home)
        try:
            async with self.run.remote():
                handle: asyncio.Future[Report] = workflow.start_activity(
                    unit.activity or unit.step.activity,
                    batch,
                    result_type=Report,
                    summary=unit.title or unit.step.title,
                    task_queue=queue,
                    schedule_to_start_timeout=HOME_PATIENCE if queue else None,
                    start_to_close_timeout=_NO_LIMIT,
                    heartbeat_timeout=timedelta(seconds=HEARTBEAT_SECONDS),
                    retry_policy=RetryPolicy(maximum_attempts=1) if queue else RETRY_POLICY,
                    cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
                )
                return await self.run.cancellable(handle)
        except ActivityError as error:
            if not queue:
                raise
            # Whatever ended it there, the journal lets any worker take over.
            if not isinstance(error.cause, TemporalTimeoutError):
                workflow.logger.warning("A batch failed on the worker that held the run's sessions: %s", error.cause)
            return Report(leaving=True, declined=True)

    def _lose_home(self, unit: Unit, batch: Batch) -> None:
        if batch.home and self.run.state.home == batch.home:
            self.run.state.home = None
            self.run.state.lost_homes.append(batch.home)
            self.run.note(unit.step.id, _LOST)


def home_queue(home: str | None) -> str | None:
    """The task queue of a run's sessions, unless it is the run's own."""
    queue = home.partition("#")[0] if home else None
    return None if queue == workflow.info().task_queue else queue
