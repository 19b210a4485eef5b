"""Reads a table file into the blob store."""

from typing import Any

from chainstay.clients.tables import read_rows
from chainstay.engine.call import Call, CallContext
from chainstay.engine.table_paths import table_path
from chainstay.nodes.read_table import ReadTable


async def prepare(step: ReadTable, context: CallContext) -> Call:
    path = await table_path(step.path, context)
    sheet = await context.text(step.sheet) or None
    encoding = await context.text(step.encoding) or None
    options = step.model_dump(include={"columns", "decimal", "dates", "totals"})

    async def send() -> dict[str, Any]:
        rows = read_rows(path, sheet, encoding=encoding, note=context.work.notes.setdefault, **options)
        return {"rows": await context.work.values.table(rows)}

    return Call(send, {"connection": "file", "tool": "read", "arguments": {"path": str(path)}}, write=False)
