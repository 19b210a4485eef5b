"""Writes an output, or any rows, to a file. A table is written a page at a time."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from chainstay.clients.tables import write_rows
from chainstay.clients.tables.writing import replacing
from chainstay.engine.table_files import export
from chainstay.errors import ChainstayError
from chainstay.flow.rows import ordered_columns
from chainstay.json_values import dumps, is_list, kind_of, loads
from chainstay.storage.values import Table, Values, serialise


def table_of(output: Any) -> Sequence[Any] | None:
    """The output itself if it is a table or a list, or else its `rows` or `result`."""
    candidates = [output.get("rows"), output.get("result")] if isinstance(output, dict) else [output]
    if isinstance(output, dict) and isinstance(output.get("result"), dict):  # A sub-flow that ends in a table.
        candidates.append(output["result"].get("rows"))
    return next(filter(is_list, candidates), None)


async def write_output(path: Path, output: Any, values: Values) -> int | None:
    """Writes the output's table, and gives its length. A .json file takes any output."""
    rows = table_of(output)
    if path.suffix.lower() == ".json":
        await asyncio.to_thread(write_json, path, output if rows is None else rows)
    elif rows is None:
        message = f"{path.name} was not written: the output is {kind_of(output)}, and not a table. Use a .json file."
        raise ChainstayError("invalid_input", message)
    else:
        await asyncio.to_thread(export, path, await values.table(rows))
    return None if rows is None else len(rows)


async def write_lines(path: Path, lines: AsyncIterator[dict[str, Any]], first: Sequence[str] = ()) -> int:
    """Through a spool, since the columns after the `first` are known only at the end, and the lines may be many."""
    columns: dict[str, Any] = dict.fromkeys(first)
    with TemporaryFile() as spool:
        async for line in lines:
            columns |= line
            spool.write(dumps(line) + b"\n")
        spool.seek(0)
        return await asyncio.to_thread(write_rows, path, map(loads, spool), ordered_columns(list(columns)))


def write_json(path: Path, value: Any) -> None:
    """Blocks."""
    with replacing(path) as file:
        file.writelines(json_pieces(value, b"\n", math.inf))
        file.write(b"\n")


def json_pieces(value: Any, margin: bytes, most_rows: float) -> Iterator[bytes]:
    """`margin` starts a line at this depth, and is empty for compact JSON."""
    inner = margin and margin + b"  "
    if isinstance(value, Table) and len(value) > most_rows:
        yield dumps(value.handle())
    elif isinstance(value, Table):
        yield b"["
        for index, row in enumerate(value):
            yield b"," * bool(index) + inner + dumps(row)
        yield margin + b"]"
    elif not serialise(value)[1]:
        yield dumps(value, indent=2 if margin else None).replace(b"\n", margin)
    else:
        named = isinstance(value, dict)
        yield b"{" if named else b"["
        for index, item in enumerate(value):
            yield b"," * bool(index) + inner + (dumps(item) + b": " if named else b"")
            yield from json_pieces(value[item] if named else item, inner, most_rows)
        yield margin + (b"}" if named else b"]")
