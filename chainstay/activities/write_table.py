"""Writes a table file."""

import asyncio
from pathlib import Path
from typing import Any

from chainstay.clients.tables import write_rows
from chainstay.engine.call import Call, CallContext
from chainstay.engine.table_paths import table_path
from chainstay.errors import ChainstayError
from chainstay.flow import rows
from chainstay.json_values import is_list, kind_of
from chainstay.nodes.write_table import WriteTable
from chainstay.storage.values import Table


async def prepare(step: WriteTable, context: CallContext) -> Call:
    path = await table_path(step.path, context)
    items = await context.render(step.rows)
    if not is_list(items):
        raise ChainstayError("template", f"`rows` gave {kind_of(items)}, not a table or a list.")
    table = await context.work.values.table(items)

    async def send() -> dict[str, Any]:
        await asyncio.to_thread(export, path, table)
        return {"path": str(path)}

    # Not a write in the call path's sense: the file is replaced whole, and a retry should bring it up to date.
    request = {"connection": "file", "tool": "write", "arguments": {"path": str(path), "rows": table.handle()}}
    return Call(send, request, write=False, costly=True)


def export(path: Path, table: Table) -> int:
    """Blocks."""
    bare = ["value"] if len(table) and not isinstance(table[0], dict) and "value" not in table.columns else []
    return write_rows(path, map(rows.as_row, table), [*bare, *rows.ordered_columns(table.columns)])
