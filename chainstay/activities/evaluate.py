"""Evaluates a step's `when` or `route`. The workflow evaluates no template itself."""

import asyncio

from temporalio import activity

from chainstay.engine import queries
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.runtime import current_runtime
from chainstay.protocol import names
from chainstay.protocol.state import Evaluated, Query


@activity.defn(name=names.EVALUATE)
@translates_errors
async def evaluate(query: Query) -> Evaluated:
    runtime = current_runtime.get()
    return await queries.evaluate(runtime, query, await runtime.scope(query.run, query.scope), asyncio.to_thread)
