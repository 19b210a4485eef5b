"""A plain human checkpoint."""

from typing import Any

from temporalio import activity

from chainstay.connections.policy import Ask
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.nodes.approval import Approval
from chainstay.protocol.batch import Batch, BatchResult


@activity.defn(name=Approval.activity)
@translates_errors
async def approval(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: Approval, context: CallContext) -> Call:
    message = await context.text(step.message)

    async def send() -> dict[str, Any]:
        decision = context.decision
        return {"approved": True, "by": decision["by"], "reason": decision["reason"]}

    ask = Ask(message, step.deadline or step.timeout, step.notify)
    return Call(send, {"tool": "approval", "message": message}, write=False, review=lambda: ask)
