"""Fails on purpose."""

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.errors import ChainstayError
from chainstay.nodes.fail import Fail
from chainstay.protocol.batch import Batch, BatchResult


@activity.defn(name=Fail.activity)
@translates_errors
async def fail(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: Fail, context: CallContext) -> Call:
    raise ChainstayError("failed", await context.text(step.message))
