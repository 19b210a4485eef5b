"""The body of every node type's activity: one pass over a unit's calls, kept alive and accounted for."""

import asyncio
import time
from contextlib import suppress

from temporalio import activity

from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call import HandBackError
from chainstay.engine.call_pipeline import CallPipeline
from chainstay.engine.runtime import Runtime
from chainstay.engine.single_call import SinglePass
from chainstay.engine.table import TablePass
from chainstay.errors import ChainstayError
from chainstay.protocol.messages import Batch, Outcome, Report, Value
from chainstay.protocol.record import Failure

_LINE_SECONDS = 2.0


async def run_batch(runtime: Runtime, batch: Batch) -> Report:
    recorded, local = await runtime.recorded(batch.run), activity.info().is_local
    away = batch.home not in (None, runtime.sessions.home)
    if away and not local:
        return Report(leaving=True, declined=True)
    if local and not recorded.steps[batch.step].instant and (away or batch.step not in recorded.quick):
        return Report(declined=True)
    began = time.monotonic()
    report = await _accounted(BatchContext(runtime, batch, recorded))
    # Going on here saves each step a trip through the workflow. One that does not simply succeed is left to it.
    outcome = report.outcome if _went_well(report) else None
    made: dict[str, Value] = {}
    for step, scope in batch.then.items():
        if outcome is None or step not in recorded.quick or time.monotonic() - began > _LINE_SECONDS:
            break
        made[f"steps.{batch.step}"] = outcome.value
        scope = {name: made.get(name, value) for name, value in scope.items()}
        batch = batch.model_copy(update={"step": step, "unit": step, "scope": scope, "asked": 0, "decisions": {}})
        following = await _accounted(BatchContext(runtime, batch, recorded))
        if outcome := following.outcome if _went_well(following) else None:
            report.then[step] = outcome
    return report


def _went_well(report: Report) -> bool:
    return report.outcome is not None and not (report.outcome.error or report.outcome.skipped)


async def _accounted(work: BatchContext) -> Report:
    runtime, batch = work.runtime, work.batch
    background = [asyncio.create_task(each) for each in (work.pulse.beat(), work.pulse.keep_flushing())]
    try:
        # After Temporal restarts, the attempt that it gave up may still be here with answers to come.
        async with runtime.unit_locks.setdefault(work.journal.folder, asyncio.Lock()):
            try:
                report = await _until_cancelled(work)
            finally:
                await work.flush()
    finally:
        for task in background:
            task.cancel()
    if report.outcome:
        lost = runtime.sessions.losses(batch.run.root)
        report.outcome.notes += [
            *work.notes,
            *(f"The session on {name} was lost; a new one was opened." for name in lost),
        ]
    for wait in report.waits:
        wait.notify = wait.notify or await work.notify_flow()
    report.leaving = batch.home is not None and activity.is_worker_shutdown() and not work.pulse.local
    return report


async def _until_cancelled(work: BatchContext) -> Report:
    task = asyncio.create_task(_pass(work))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        why = activity.cancellation_details()
        if why and not why.cancel_requested and not why.worker_shutdown and not work.pulse.local:
            # Temporal gave this attempt up. It sends nothing more, but the answers to come will settle their doubt.
            work.pulse.stale = True
        else:
            work.pulse.cancelled = True
            task.cancel()
        with suppress(asyncio.CancelledError):
            report = await task
            if why and why.cancel_requested:
                return report
        raise


async def _pass(work: BatchContext) -> Report:
    try:
        work.scope = await work.runtime.scope(work.batch.run, work.batch.scope)
        caller = CallPipeline(work, await work.runtime.preparer(work.step))
        report = await (TablePass if work.table else SinglePass)(work, caller).run()
    except HandBackError as back:
        return back.report
    except ChainstayError as error:
        message = work.runtime.secrets.redact(error.message)
        report = Report(outcome=Outcome(error=Failure(code=error.code, message=message)))
    else:
        report.home = report.home or caller.home
    if report.outcome and (failure := report.outcome.error) and not (work.batch.part or work.batch.in_round):
        failure.step = work.batch.step
        failure.message = f"{work.flow.place(work.batch.step)}: {failure.message}"
    return report
