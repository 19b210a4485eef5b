"""Names values."""

from chainstay.engine.call import Call, CallContext, computed
from chainstay.nodes.set_values import SetValues


async def prepare(step: SetValues, context: CallContext) -> Call:
    return computed(await context.render(step.values))
