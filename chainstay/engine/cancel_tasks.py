"""Cancels the tasks and message batches of a cancelled run, which between polls has no activity to hear of it."""

import asyncio
from contextlib import suppress

from temporalio import activity

from chainstay.engine.activity_errors import NOT_THE_CALLS_FAULT
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.batch_pass import BatchPass
from chainstay.engine.claude.batch_ledger import BatchLedger
from chainstay.engine.inline.jobs import make_pipeline
from chainstay.engine.runtime import Runtime, current_runtime
from chainstay.engine.tasks import markers_of
from chainstay.errors import ChainstayError
from chainstay.nodes.base.claude_step import ClaudeStep
from chainstay.protocol import names
from chainstay.protocol.batch import Batch
from chainstay.protocol.interrupts import BatchInterruptError
from chainstay.protocol.messages import Run

_PATIENCE_SECONDS = 8.0
"""A server that does not answer must not keep the run from ending."""


async def cancel_tasks(run: Run) -> None:
    """A run that has failed leaves its tasks running, for a retry to pick up.

    The outermost run also sees to those that its sub-flows could not reach from the worker on which they ended.
    """
    runtime = current_runtime.get()
    with suppress(TimeoutError, *NOT_THE_CALLS_FAULT):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            keys = await runtime.blobs.keys(markers_of(run))
            if keys and await _was_cancelled():
                await asyncio.gather(*(_cancel_unit(runtime, run, key) for key in keys))


async def _was_cancelled() -> bool:
    described = await activity.client().get_workflow_handle(activity.info().workflow_id or "").describe()
    return described.raw_description.workflow_extended_info.cancel_requested


async def _cancel_unit(runtime: Runtime, run: Run, key: str) -> None:
    # The last are for a unit whose connection is paused or on another worker, and for a marker cut short by a crash.
    with suppress(*NOT_THE_CALLS_FAULT, ChainstayError, BatchInterruptError, ValueError):
        batch = Batch.model_validate_json(await runtime.blobs.find(key) or b"")
        if run.options.depth and batch.run.id != run.id:
            return
        shared = BatchContext(runtime, batch, await runtime.definitions.of(batch.run))
        shared.scope = await runtime.scope(batch.run, batch.scope)
        if isinstance(shared.step, ClaudeStep) and shared.step.is_batched:
            await BatchLedger(shared).cancel()
            return
        shared.cancels_tasks = True
        prepare = runtime.prepare_of(names.CLAUDE_TOOL if batch.part else shared.step.activity, shared.step)
        try:
            await BatchPass(shared, make_pipeline(shared, prepare)).attempt()
        finally:
            await shared.flush()
