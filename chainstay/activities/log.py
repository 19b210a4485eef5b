"""Says something to whoever watches."""

import logging

from chainstay.engine.call import Call, CallContext
from chainstay.json_values import shorten
from chainstay.nodes.log import Log

logger = logging.getLogger("chainstay.flow")


async def prepare(step: Log, context: CallContext) -> Call:
    work = context.work
    output = {"message": work.runtime.secrets.redact(await context.text(step.message))}

    async def send() -> dict[str, str]:
        shown = shorten(output["message"], 20_000)
        work.feed.log(shown)
        logger.info("%s", shown, extra={"run": work.batch.run.id, "step": work.batch.step})
        return output

    return Call(send, output, write=False, audited=False)
