"""Writes a table file."""

import asyncio
from typing import Any

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.engine.table_files import export, table_path
from chainstay.errors import ChainstayError
from chainstay.json_values import is_list, kind_of
from chainstay.nodes.write_table import WriteTable
from chainstay.protocol.batch import Batch, BatchResult


@activity.defn(name=WriteTable.activity)
@translates_errors
async def write_table(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: WriteTable, context: CallContext) -> Call:
    path = await table_path(step.path, context)
    items = await context.render(step.rows)
    if not is_list(items):
        raise ChainstayError("template", f"`rows` gave {kind_of(items)}, not a table or a list.")
    table = await context.values.table(items)

    async def send() -> dict[str, Any]:
        await asyncio.to_thread(export, path, table)
        return {"path": str(path)}

    # Not a write in the ledger's sense: the file is replaced whole, and a retry should bring it up to date.
    request = {"connection": "file", "tool": "write", "arguments": {"path": str(path), "rows": table.handle()}}
    return Call(send, request, write=False, costly=True)
