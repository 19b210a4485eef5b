"""A plain human checkpoint."""

from typing import Any

from temporalio import activity

from chainstay.connections.policy import Ask
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.flow import rows
from chainstay.nodes.approval import Approval
from chainstay.protocol.batch import Batch, BatchResult


@activity.defn(name=Approval.activity)
@translates_errors
async def approval(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: Approval, context: CallContext) -> Call:
    message = await context.text(step.message)
    request: dict[str, Any] = {"tool": "approval", "message": message}
    if context.in_table:
        row = {name: cell for name, cell in rows.as_row(context.scope["row"]).items() if name not in rows.MARKERS}
        request |= {"arguments": row, "cells": {name: row.get(name) for name in step.edit}}

    async def send() -> dict[str, Any]:
        decision = context.decision
        if context.in_table:
            return {name: edit["to"] for name, edit in decision.get("edits", {}).items()}
        return {"approved": True, "by": decision["by"], "reason": decision["reason"]}

    ask = Ask(message, step.deadline or step.timeout, step.notify, edit=step.edit if context.in_table else None)
    return Call(send, request, write=False, review=lambda: ask)
