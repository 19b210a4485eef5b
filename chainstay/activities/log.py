"""Says something to whoever watches."""

import logging

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.json_values import shorten
from chainstay.nodes.log import Log
from chainstay.protocol.batch import Batch, BatchResult

logger = logging.getLogger("chainstay.flow")


@activity.defn(name=Log.activity)
@translates_errors
async def log(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: Log, context: CallContext) -> Call:
    output = {"message": context.secrets.redact(await context.text(step.message))}

    async def send() -> dict[str, str]:
        shown = shorten(output["message"], 20_000)
        context.live_output.log(shown)
        logger.info("%s", shown, extra={"run": context.batch.run.id, "step": context.batch.step})
        return output

    return Call(send, output, write=False, audited=False)
