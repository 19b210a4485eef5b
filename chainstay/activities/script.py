"""Runs JavaScript."""

import asyncio
import time
from typing import Any

from temporalio import activity

from chainstay import limits
from chainstay.clients.javascript import JavaScript
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.json_values import without_tables
from chainstay.nodes.script import Script
from chainstay.notation import as_in
from chainstay.protocol.batch import Batch, BatchResult
from chainstay.storage.values import serialise


@activity.defn(name=Script.activity)
@translates_errors
async def script(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: Script, context: CallContext) -> Call:
    name = "chunk" if step.rows_per_call else "row"
    row = {name: context.scope[name]} if name in context.scope and not context.batch.part else {}
    variables = row | await context.render(step.variables)

    async def send() -> dict[str, Any]:
        has_tables = serialise(variables)[1]
        plain = await asyncio.to_thread(without_tables, variables) if has_tables else variables
        engine, seconds, now = context.client(JavaScript), step.timeout or limits.SCRIPT_SECONDS, time.time()
        result = await context.redacted.through(
            lambda given, twice: engine.run(step.javascript, given, seconds=seconds, frozen_at=now if twice else None),
            plain,
        )
        return {"result": await asyncio.to_thread(as_in, result, plain) if has_tables else as_in(result, plain)}

    return Call(send, variables, write=False, audited=False, timed=False)
