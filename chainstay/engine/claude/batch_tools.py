"""Makes a tool call that Claude asked for in a message batch, inside the table's own activity.

It goes through the call pipeline as a unit of its own, so it is gated and audited, and a later pass finds its result.
"""

import time
from typing import Any

from chainstay.engine.batch_context import BatchContext
from chainstay.engine.batch_pass import BatchPass
from chainstay.engine.call import Call, CallContext, Prepare
from chainstay.engine.inline.jobs import make_pipeline
from chainstay.errors import ChainstayError
from chainstay.protocol.batch import BatchResult, JournalMark
from chainstay.protocol.interrupts import BatchInterruptError


async def call_tool(context: CallContext, part: str, name: str, prepare: Prepare) -> Any:
    """Gives its output, or raises its error. `name` tells it from the step's other tool calls."""
    outer = context.shared

    async def read_only(step: Any, own: CallContext) -> Call:
        call = await prepare(step, own)
        if call.write:
            raise ChainstayError("blocked", "The tool is no longer read-only, so it was not called.")
        if call.review and call.review() and not outer.batch.run.options.approved_by:
            raise ChainstayError("denied", "The call needs an approval, which a message batch cannot wait for.")
        return call

    while True:
        batch = outer.batch.model_copy(update={"part": part, "unit": f"{outer.batch.unit}/{name}", "in_row": True})
        inner = BatchContext(outer.runtime, batch, outer.recorded)
        inner.journal.mark, inner.heartbeat, inner.scope = JournalMark(), outer.heartbeat, context.scope
        try:
            result = await BatchPass(inner, make_pipeline(inner, read_only)).run()
        finally:
            await inner.flush()
        if result.outcome and result.outcome.error:
            raise ChainstayError("tool_error", result.outcome.error.message)
        if result.outcome:
            return await outer.values.unpack(result.outcome.value)
        if any(wait.kind == "question" for wait in result.waits):
            raise ChainstayError("denied", "The tool asked a question, which a message batch cannot wait for.")
        if result.waits or not result.wake_in:
            raise BatchInterruptError(
                BatchResult(waits=result.waits, paused=result.paused, session_worker=result.session_worker)
            )
        due = time.monotonic() + result.wake_in
        while (left := due - time.monotonic()) > 0:
            await outer.idle(left)
