"""Works out a wait, which the workflow keeps on a timer."""

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.errors import ChainstayError
from chainstay.flow.fields import seconds
from chainstay.nodes.wait import Wait
from chainstay.protocol.batch import Batch, BatchResult, Job


@activity.defn(name=Wait.activity)
@translates_errors
async def wait(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: Wait, context: CallContext) -> Call:
    try:
        data = {"seconds": seconds(await context.render(step.duration))}
    except ValueError as error:
        raise ChainstayError("template", f"{error}.") from None

    async def send() -> Job:
        return Job(kind="wait", data=data | {"left": data["seconds"] - context.job_age})

    return Call(send, data, write=False, audited=False, delegated=True)
