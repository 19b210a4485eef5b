"""Says whether a round of `repeat` is the last, and stores what it collects."""

import asyncio

from temporalio import activity

from chainstay.engine import queries
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.runtime import current_runtime
from chainstay.protocol import names
from chainstay.protocol.state import Query, Round


@activity.defn(name=names.JUDGE_ROUND)
@translates_errors
async def judge_round(query: Query) -> Round:
    runtime = current_runtime.get()
    return await queries.judge_round(runtime, query, await runtime.scope(query.run, query.scope), asyncio.to_thread)
