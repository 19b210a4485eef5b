"""Works out a wait, which the workflow keeps on a timer."""

from chainstay.activities.call import Call, CallContext
from chainstay.flow.errors import ChainstayError
from chainstay.flow.fields import seconds
from chainstay.flow.messages import Job
from chainstay.nodes.wait import Wait


async def prepare(step: Wait, context: CallContext) -> Call:
    try:
        data = {"seconds": seconds(await context.render(step.duration))}
    except ValueError as error:
        raise ChainstayError("template", f"{error}.") from None

    async def send() -> Job:
        return Job(kind="wait", data=data)

    return Call(send, data, write=False, audited=False, delegated=True)
