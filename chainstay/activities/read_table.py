"""Reads table files into the blob store."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from temporalio import activity

from chainstay.clients.data_files import data_path
from chainstay.clients.tables import read_rows
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.engine.table_files import table_path
from chainstay.errors import ChainstayError
from chainstay.nodes.read_table import ReadTable
from chainstay.protocol.batch import Batch, BatchResult
from chainstay.templates.render import uses_data
from chainstay.words import counted


@activity.defn(name=ReadTable.activity)
@translates_errors
async def read_table(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: ReadTable, context: CallContext) -> Call:
    path = await table_path(step.path, context)
    sheet = await context.text(step.sheet) or None
    encoding = await context.text(step.encoding) or None
    file_column = await context.text(step.file_column) or None
    options = step.model_dump(include={"columns", "decimal", "dates", "totals", "hidden"})

    def rows() -> Iterator[dict[str, Any]]:
        for file in _matches(step, path, context) if _is_pattern(step.path) else [path]:
            for row in read_rows(file, sheet, encoding=encoding, note=context.note, **options):
                if file_column in row:
                    raise ChainstayError("invalid_input", f"{file} has a column {file_column!r}. Change `file_column`.")
                yield row if file_column is None else row | {file_column: file.name}

    async def send() -> dict[str, Any]:
        return {"rows": await context.values.table(rows())}

    return Call(send, {"connection": "file", "tool": "read", "arguments": {"path": str(path)}}, write=False)


def _is_pattern(written: str) -> bool:
    """Only the author can write one: a `*` in data is part of a name."""
    return bool(re.search(r"(^|/)[^/{}]*\*[^/{}]*$", written))


def _matches(step: ReadTable, pattern: Path, context: CallContext) -> list[Path]:
    """In order of name, without hidden files and the locks that Excel leaves. Blocks."""
    if not pattern.parent.is_dir():
        raise ChainstayError("invalid_input", f"There is no folder {pattern.parent}. Check the path.")
    wanted = re.compile(r"(?![.]|~\$)" + ".*".join(map(re.escape, pattern.name.split("*"))), re.IGNORECASE | re.DOTALL)
    found = sorted(file for file in pattern.parent.iterdir() if wanted.fullmatch(file.name) and not file.is_dir())
    for file in found:
        data_path(context.data_folder, str(file), from_data=uses_data(step.path))
    context.note(f"{counted(len(found), 'file')} matched {pattern}.")
    return found
