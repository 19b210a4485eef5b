"""Works out a wait, which the workflow keeps on a timer."""

from chainstay.engine.call import Call, CallContext
from chainstay.errors import ChainstayError
from chainstay.flow.fields import seconds
from chainstay.nodes.wait import Wait
from chainstay.protocol.messages import Job


async def prepare(step: Wait, context: CallContext) -> Call:
    try:
        data = {"seconds": seconds(await context.render(step.duration))}
    except ValueError as error:
        raise ChainstayError("template", f"{error}.") from None

    async def send() -> Job:
        return Job(kind="wait", data=data)

    return Call(send, data, write=False, audited=False, delegated=True)
