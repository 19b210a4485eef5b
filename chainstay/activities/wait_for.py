"""Looks for an event. While it has not come, the workflow waits, and is woken by whoever delivers one."""

from typing import Any

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.errors import NoEventYetError
from chainstay.nodes.wait_for import WaitFor
from chainstay.protocol.batch import Batch, BatchResult
from chainstay.storage.events import checked_name


@activity.defn(name=WaitFor.activity)
@translates_errors
async def wait_for(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: WaitFor, context: CallContext) -> Call:
    event = checked_name(await context.text(step.event))

    async def send() -> dict[str, Any]:
        if not await context.inbox.has(event):
            raise NoEventYetError(event, step.deadline or step.timeout)
        return {"result": await context.inbox.value_of(event)}

    return Call(send, {"tool": "wait_for", "arguments": {"event": event}}, write=False, costly=True, timed=False)
