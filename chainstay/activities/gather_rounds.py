"""Joins what the rounds of `repeat` have collected."""

import asyncio

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.runtime import current_runtime
from chainstay.protocol import names
from chainstay.protocol.messages import Value
from chainstay.protocol.state import Query
from chainstay.storage.values import Table


@activity.defn(name=names.GATHER_ROUNDS)
@translates_errors
async def gather_rounds(query: Query) -> Value:
    """The last round's output, with the `rows` of them all."""
    runtime = current_runtime.get()
    values = runtime.values(query.run)
    tables: list[Table] = [await values.unpack(each) for each in query.collected]
    table = await asyncio.to_thread(lambda: values.join((each.pages, each.columns) for each in tables))
    output = await values.unpack(query.output)
    return await values.pack({**(output if isinstance(output, dict) else {"result": output}), "rows": table})
