"""The body of every node type's activity. It runs one batch, which goes through a step's calls.

It keeps the activity alive with heartbeats, and turns the batch's result into a success or a failure for Temporal.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta

from temporalio import activity

from chainstay.engine.activity_errors import NOT_THE_CALLS_FAULT, expected_failure
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.batch_pass import BatchPass
from chainstay.engine.call import Prepare
from chainstay.engine.inline.jobs import make_pipeline
from chainstay.engine.runtime import current_runtime
from chainstay.errors import ChainstayError
from chainstay.flow.step import HasSteps
from chainstay.protocol.batch import Batch, BatchResult
from chainstay.protocol.interrupts import BatchInterruptError
from chainstay.storage.blobs import StoreError, waits_out_outage

Around = Callable[[BatchContext, Callable[[], Awaitable[BatchResult]]], Awaitable[BatchResult]]
"""Does an activity's work, given a function that makes one pass over the rows."""
_FLUSH_SECONDS = 0.1
_OUTAGE_PATIENCE = 3.0
"""How long a batch waits for the store when it has nothing to lose, or must end."""


async def run_batch(
    batch: Batch, prepare: Prepare, *, replaceable: bool = True, around: Around | None = None
) -> BatchResult:
    """A call that failed is raised, with its error code as the type, so that history shows it as a failure.

    If `replaceable`, a `prepare` that the worker's owner has given for the step's type takes this one's place.
    """
    runtime, local = current_runtime.get(), activity.info().is_local
    recorded = await runtime.definitions.of(batch.run)
    step = recorded.steps[batch.step]
    only_computes = step.instant and not (isinstance(step, HasSteps) and step.is_table)
    if batch.session_worker not in (None, runtime.sessions.address) and not only_computes:
        return BatchResult(quick=False) if local else BatchResult(worker_left=True)
    shared = BatchContext(runtime, batch, recorded)
    prepare = runtime.prepares.get(type(shared.step), prepare) if replaceable else prepare
    result = await _Attempt(shared, prepare, around).run()
    if failure := result.outcome and result.outcome.error:
        raise expected_failure(failure.code, failure.message, result)
    if failure := result.retrying:
        by_temporal = result.wake_in <= runtime.longest_retry_delay and not result.worker_left
        delay = timedelta(seconds=result.wake_in)
        raise expected_failure(
            failure.code, failure.message, result, non_retryable=not by_temporal, next_retry_delay=delay
        )
    if not shared.table and result.waits and result.waits[0].kind == "outcome_unknown":
        raise expected_failure("outcome_unknown", result.waits[0].message.partition("\n")[0], result)
    return result


class _Attempt:
    """One attempt at a batch's activity."""

    def __init__(self, shared: BatchContext, prepare: Prepare, around: Around | None) -> None:
        self._shared = shared
        self._around = around
        self._pass = BatchPass(shared, make_pipeline(shared, prepare))
        self._failed_at = 0.0

    async def run(self) -> BatchResult:
        shared, batch = self._shared, self._shared.batch
        waits_out_outage.set(self._waits_for_store)
        background = [asyncio.create_task(self._keep_flushing())]
        if not shared.heartbeat.local:
            background.append(asyncio.create_task(shared.heartbeat.run()))
        try:
            result = await self._until_cancelled()
        finally:
            for task in background:
                task.cancel()
        if result.outcome:
            lost = shared.runtime.sessions.losses(batch.run.root)
            result.outcome.notes += [
                *shared.notes,
                *(f"The session on {name} was lost; a new one was opened." for name in lost),
            ]
            if (failure := result.outcome.error) and not (batch.part or batch.in_round):
                failure.step, failure.message = (
                    batch.step,
                    f"{shared.recorded.flow.place(batch.step)}: {failure.message}",
                )
        for wait in result.waits:
            wait.notify = wait.notify or await shared.notify_flow()
        result.mark, result.took_jobs = shared.journal.mark, self._pass.took_jobs
        result.session_worker = result.session_worker or batch.session_worker
        if activity.is_worker_shutdown():
            result.worker_left = batch.session_worker == shared.runtime.sessions.address
            # Keeps the workflow from running more local activities on this worker, which is stopping.
            result.quick = False
        return result

    async def _until_cancelled(self) -> BatchResult:
        heartbeat, task = self._shared.heartbeat, asyncio.create_task(self._in_turn())
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            why = activity.cancellation_details()
            if why and not why.worker_shutdown and not (why.cancel_requested and await heartbeat.is_cancel_meant()):
                heartbeat.given_up = True  # The answers that are still to come will settle their doubt.
            else:
                heartbeat.cancelled = True
                task.cancel()
            with suppress(asyncio.CancelledError, *NOT_THE_CALLS_FAULT):
                result = await task
                if why and why.cancel_requested:
                    return result
            raise

    async def _in_turn(self) -> BatchResult:
        shared = self._shared
        lock = shared.runtime.unit_locks.setdefault(shared.journal.folder, asyncio.Lock())
        try:
            while lock.locked():  # An attempt that Temporal gave up is still here, with answers to come.
                await shared.idle(0.05)
            async with lock:
                try:
                    scope = await shared.runtime.scope(shared.batch.run, shared.batch.scope)
                    shared.scope = await shared.redacted.watch(scope, shared.batch.scope)
                    result = await (self._around(shared, self._pass.run) if self._around else self._pass.run())
                finally:
                    shared.forget_scope()
                    await shared.flush()
            await shared.journal.commit()
            return result
        except (BatchInterruptError, ChainstayError) as error:
            return self._pass.ended_by(error)

    async def _keep_flushing(self) -> None:
        """Stores new journal entries in the background.

        An error is ignored here, since the batch's own next flush raises it.
        """
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            with suppress(*NOT_THE_CALLS_FAULT):
                await self._shared.flush()
            if time.monotonic() > self._failed_at + _OUTAGE_PATIENCE and self._failed_at:
                self._shared.progress.pop("held", None)
                self._failed_at = 0

    def _waits_for_store(self, error: StoreError, waited: float) -> bool:
        """Whether to keep waiting for the store.

        Answers that are not stored yet are worth any wait, or their writes would be in doubt.
        """
        shared = self._shared
        self._failed_at, shared.progress["held"] = time.monotonic(), str(error)
        must_end = shared.heartbeat.cancelled or activity.is_worker_shutdown()
        return waited < _OUTAGE_PATIENCE or (shared.journal.has_added and not must_end)
