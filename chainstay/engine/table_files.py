"""Where a table file may be, and writing a table to one."""

from pathlib import Path

from chainstay.clients.data_files import data_path
from chainstay.clients.tables import check_format, write_rows
from chainstay.engine.call import CallContext
from chainstay.flow import rows
from chainstay.storage.values import Table
from chainstay.templates.render import uses_data


async def table_path(written: str, context: CallContext) -> Path:
    path = data_path(context.data_folder, await context.text(written), from_data=uses_data(written))
    check_format(path)
    return path


def export(path: Path, table: Table) -> int:
    """Blocks."""
    bare = ["value"] if len(table) and not isinstance(table[0], dict) and "value" not in table.columns else []
    return write_rows(path, map(rows.as_row, table), [*bare, *rows.ordered_columns(table.columns)])
