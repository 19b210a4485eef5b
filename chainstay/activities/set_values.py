"""Names values."""

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext, computed
from chainstay.nodes.set_values import SetValues
from chainstay.protocol.batch import Batch, BatchResult


@activity.defn(name=SetValues.activity)
@translates_errors
async def set_values(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: SetValues, context: CallContext) -> Call:
    return computed(await context.render(step.values))
