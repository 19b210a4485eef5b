"""Runs one batch as an activity. For a single call, Temporal's timeouts and retries are the step's."""

import asyncio
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, FailureError, TimeoutType
from temporalio.exceptions import TimeoutError as TemporalTimeoutError

from chainstay.protocol.batch import HEARTBEAT_SECONDS, Batch, BatchResult, JournalMark
from chainstay.walk.flow_run import StoppedError
from chainstay.walk.units import Unit
from chainstay.workflows.outages import cause_of
from chainstay.workflows.run_state import CRASH_RETRIES, NO_LIMIT, RunState, as_summary

SESSION_PATIENCE = timedelta(seconds=3)
"""A worker that holds a run's sessions and takes no task for this long is taken to be gone."""
_AROUND_THE_CALL = 10.0
"""Seconds for an activity to pass the gate and store its outcome, beyond those for connecting and calling."""


async def schedule_batch(run: RunState, unit: Unit, batch: Batch, last: BatchResult) -> BatchResult:
    """`last` is what the unit's previous batch came to."""
    local = last.quick is not False and _may_be_local(run, unit, batch)

    async def attempt() -> BatchResult:
        nonlocal local
        queue = None if local else session_queue(batch.session_worker)
        try:
            return await run.activity(lambda: _start(unit, batch, last.needs_seconds, queue, local=local), local=local)
        except FailureError as error:
            cause, local = cause_of(error), False
            # With a result as its detail, it is the call that failed, which the flow may provide for.
            if isinstance(cause, ApplicationError) and cause.details and isinstance(cause.details[0], dict):
                return BatchResult.model_validate(cause.details[0])
            if run.failure:
                raise StoppedError from None
            if isinstance(cause, TemporalTimeoutError):
                for details in cause.last_heartbeat_details:
                    batch.mark = batch.mark.merged(JournalMark(**details["mark"]))
                if queue and cause.type != TimeoutType.START_TO_CLOSE:  # The journal lets any worker take over.
                    return BatchResult(worker_left=True, mark=batch.mark)
            raise

    return await run.outages.outlast(attempt, run.pause)


def session_queue(worker: str | None) -> str | None:
    """The task queue of the worker that holds a run's sessions, unless it is the run's own."""
    queue = worker.partition("#")[0] if worker else None
    return None if queue == workflow.info().task_queue else queue


def _may_be_local(run: RunState, unit: Unit, batch: Batch) -> bool:
    """A local activity saves two round trips. But it holds up the other branches, so a call is one only when alone."""
    if unit.is_table or unit.part:
        return False
    at_hand = batch.session_worker in (None, run.state.began_on)
    only_records = unit.starts_rounds or bool(batch.finished)
    return unit.step.instant or (
        at_hand and (only_records or (unit.step.id in run.state.quick and run.running_steps == 1))
    )


def _start(
    unit: Unit, batch: Batch, needs: float | None, queue: str | None, *, local: bool
) -> "asyncio.Future[BatchResult]":
    step = unit.step
    seconds = None if unit.is_table else needs or step.timeout
    options: dict[str, Any] = {
        "result_type": BatchResult,
        "summary": as_summary(_summary(unit, batch)),
        "start_to_close_timeout": timedelta(seconds=seconds + step.connect_timeout + _AROUND_THE_CALL)
        if seconds
        else NO_LIMIT,
        # The activity gives each failure the step's own back-off. The intervals here are for a worker that dies.
        "retry_policy": CRASH_RETRIES if unit.is_table else _attempts(step.attempts),
        "cancellation_type": workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    }
    name = unit.activity_name
    if local:
        return workflow.start_local_activity(name, batch, **options)
    return workflow.start_activity(
        name,
        batch,
        task_queue=queue,
        schedule_to_start_timeout=SESSION_PATIENCE if queue else None,
        heartbeat_timeout=timedelta(seconds=HEARTBEAT_SECONDS),
        **options,
    )


def _attempts(most: int) -> RetryPolicy:
    return RetryPolicy(CRASH_RETRIES.initial_interval, 2, CRASH_RETRIES.maximum_interval, min(most, 2**31 - 1))


def _summary(unit: Unit, batch: Batch) -> str:
    if batch.finished and not unit.is_table:
        return f"{unit.step.id}: record its result"
    summary = unit.summary or unit.step.summary
    if unit.is_table:
        return f"{summary}, for each row"
    return f"{unit.step.id}: begin the rounds" if unit.starts_rounds else summary + f", row {unit.row}" * bool(unit.row)
