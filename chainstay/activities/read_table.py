"""Reads a table file into the blob store."""

from typing import Any

from chainstay.clients.tables import read_rows
from chainstay.engine.call import Call, CallContext
from chainstay.engine.table_paths import table_path
from chainstay.nodes.read_table import ReadTable


async def prepare(step: ReadTable, context: CallContext) -> Call:
    path = await table_path(step.path, context)
    sheet = await context.text(step.sheet) or None

    async def send() -> dict[str, Any]:
        return {"rows": await context.work.values.table(read_rows(path, sheet))}

    return Call(send, {"connection": "file", "tool": "read", "arguments": {"path": str(path)}}, write=False)
