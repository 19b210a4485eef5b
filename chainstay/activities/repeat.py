"""Hands a step that has `repeat` to the workflow, which runs each round as an activity of the step's own type."""

from typing import cast

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.flow.step import CallStep, Repeat
from chainstay.protocol import names
from chainstay.protocol.batch import Batch, BatchResult, Job


@activity.defn(name=names.REPEAT)
@translates_errors
async def repeat(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare, replaceable=False)


async def prepare(step: CallStep, context: CallContext) -> Call:
    rounds = cast(Repeat, step.repeat)

    async def send() -> Job:
        data = {"every": rounds.every, "max": rounds.max, "collects": rounds.collect is not None}
        return Job(kind="repeat", data=data, scope=await context.job_scope())

    request = {"row": context.scope["row"]} if context.in_table else context.seen(context.shared.recorded.reads(step))
    return Call(send, request, write=False, audited=False, delegated=True, resumable=True)
