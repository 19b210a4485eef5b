"""Where a table file may be, and writing a table to one."""

from pathlib import Path

from chainstay.clients.tables import check_format, write_rows
from chainstay.engine.call import CallContext
from chainstay.errors import ChainstayError
from chainstay.flow import rows
from chainstay.storage.values import Table
from chainstay.templates.render import uses_data


async def table_path(written: str, context: CallContext) -> Path:
    """The author may name any file. Data may name one only inside the data folder, links resolved."""
    folder = context.data_folder.resolve()
    text = await context.text(written)
    if "\0" in text:
        raise ChainstayError("invalid_arguments", "A path cannot hold a NUL character.")
    path = (folder / text).resolve()
    if uses_data(written) and not path.is_relative_to(folder):
        raise ChainstayError(
            "blocked", f"The path {text!r} comes from data and leaves the data folder, which CHAINSTAY_DATA sets."
        )
    check_format(path)
    return path


def export(path: Path, table: Table) -> int:
    """Blocks."""
    bare = ["value"] if len(table) and not isinstance(table[0], dict) and "value" not in table.columns else []
    return write_rows(path, map(rows.as_row, table), [*bare, *rows.ordered_columns(table.columns)])
