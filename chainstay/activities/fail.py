"""Fails on purpose."""

from chainstay.engine.call import Call, CallContext
from chainstay.errors import ChainstayError
from chainstay.nodes.fail import Fail


async def prepare(step: Fail, context: CallContext) -> Call:
    raise ChainstayError("failed", await context.text(step.message))
