"""JSON on standard output and in files. A table is written a page at a time."""

import asyncio
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from chainstay.cli.common import counted, printable, say
from chainstay.clients.tables.writing import replacing
from chainstay.engine.table_files import export
from chainstay.errors import ChainstayError
from chainstay.json_values import dumps, is_list, kind_of
from chainstay.protocol.record import Record
from chainstay.storage.values import Table, Values, serialise

_SHOWN_ROWS = 2000
_SHOWN_AT_TERMINAL = 20
"""More would scroll the closing line away."""


def print_json(value: Any, *, brief: bool = False) -> None:
    """With `brief`, a large table is shown as its handle."""
    terminal = sys.stdout.isatty()
    most = math.inf if not brief else _SHOWN_AT_TERMINAL if terminal else _SHOWN_ROWS
    for piece in _pieces(value, b"\n" if terminal else b"", most):
        sys.stdout.buffer.write(printable(piece.decode()).encode() if terminal else piece)
    sys.stdout.buffer.write(b"\n")
    sys.stdout.buffer.flush()


def print_record(record: Record, output: Any, *, brief: bool = False) -> None:
    print_json(record.model_dump() | {"output": output}, brief=brief)


async def write_out(path: Path, output: Any, values: Values) -> None:
    """Writes the output's table: itself, or its `rows` or `result`. A .json file takes any output."""
    candidates = [output.get("rows"), output.get("result")] if isinstance(output, dict) else [output]
    if isinstance(output, dict) and isinstance(output.get("result"), dict):  # A sub-flow that ends in a table.
        candidates.append(output["result"].get("rows"))
    rows = next(filter(is_list, candidates), None)
    if path.suffix.lower() == ".json":
        await asyncio.to_thread(_write_json, path, output if rows is None else rows)
    elif rows is None:
        message = f"{path.name} was not written: the output is {kind_of(output)}, and not a table. Use a .json file."
        raise ChainstayError("invalid_input", message)
    else:
        await asyncio.to_thread(export, path, await values.table(rows))
    say(f"Wrote {'the output' if rows is None else counted(len(rows), 'row')} to {path}")


def _write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.writelines(_pieces(value, b"\n", math.inf))
        file.write(b"\n")


def _pieces(value: Any, margin: bytes, most_rows: float) -> Iterator[bytes]:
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
            yield from _pieces(value[item] if named else item, inner, most_rows)
        yield margin + (b"}" if named else b"]")
