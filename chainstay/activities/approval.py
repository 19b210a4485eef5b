"""A plain human checkpoint."""

from typing import Any

from chainstay.engine.call import Ask, Call, CallContext
from chainstay.nodes.approval import Approval


async def prepare(step: Approval, context: CallContext) -> Call:
    message = await context.text(step.message)

    async def send() -> dict[str, Any]:
        decision = context.entry["decision"]
        return {"approved": True, "by": decision["by"], "reason": decision["reason"]}

    ask = Ask(message, step.deadline or step.timeout, step.notify)
    return Call(send, {"tool": "approval", "message": message}, write=False, review=lambda: ask)
