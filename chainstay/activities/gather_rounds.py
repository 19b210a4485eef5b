"""Joins what the rounds of `repeat` have collected."""

from temporalio import activity

from chainstay.engine import queries
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.runtime import current_runtime
from chainstay.protocol import names
from chainstay.protocol.messages import Value
from chainstay.protocol.state import Query


@activity.defn(name=names.GATHER_ROUNDS)
@translates_errors
async def gather_rounds(query: Query) -> Value:
    return await queries.gather_rounds(current_runtime.get(), query)
