"""Reads a table file into the blob store."""

from typing import Any

from temporalio import activity

from chainstay.clients.tables import read_rows
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.engine.table_files import table_path
from chainstay.nodes.read_table import ReadTable
from chainstay.protocol.batch import Batch, BatchResult


@activity.defn(name=ReadTable.activity)
@translates_errors
async def read_table(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: ReadTable, context: CallContext) -> Call:
    path = await table_path(step.path, context)
    sheet = await context.text(step.sheet) or None
    encoding = await context.text(step.encoding) or None
    options = step.model_dump(include={"columns", "decimal", "dates", "totals", "hidden"})

    async def send() -> dict[str, Any]:
        rows = read_rows(path, sheet, encoding=encoding, note=context.note, **options)
        return {"rows": await context.values.table(rows)}

    return Call(send, {"connection": "file", "tool": "read", "arguments": {"path": str(path)}}, write=False)
