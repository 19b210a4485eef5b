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
    """The last round's output, with the `rows` of them all, and in `content` what the others sent besides."""
    runtime = current_runtime.get()
    values = runtime.values(query.run)
    rounds: list[dict[str, Table]] = [await values.unpack(each) for each in query.collected]
    tables = [each["rows"] for each in rounds if "rows" in each]
    table = await asyncio.to_thread(lambda: values.join((each.pages, each.columns) for each in tables))
    output = await values.unpack(query.output)
    output = output if isinstance(output, dict) else {"result": output}
    if earlier := await asyncio.to_thread(lambda: [block for each in rounds for block in each.get("content", ())]):
        output = {**output, "content": [*earlier, *output["content"]]}
    return await values.pack({**output, "rows": table})
