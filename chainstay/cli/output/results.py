"""JSON on standard output and in files. A table is written a page at a time."""

import math
import sys
from pathlib import Path
from typing import Any

from chainstay.cli.common import counted, printable, say
from chainstay.protocol.record import Record
from chainstay.runs.exports import json_pieces, write_output
from chainstay.storage.values import Values

_SHOWN_ROWS = 2000
_SHOWN_AT_TERMINAL = 20
"""More would scroll the closing line away."""


def print_json(value: Any, *, brief: bool = False) -> None:
    """With `brief`, a large table is shown as its handle."""
    terminal = sys.stdout.isatty()
    most = math.inf if not brief else _SHOWN_AT_TERMINAL if terminal else _SHOWN_ROWS
    for piece in json_pieces(value, b"\n" if terminal else b"", most):
        sys.stdout.buffer.write(printable(piece.decode()).encode() if terminal else piece)
    sys.stdout.buffer.write(b"\n")
    sys.stdout.buffer.flush()


def print_record(record: Record, output: Any, *, brief: bool = False) -> None:
    print_json(record.model_dump() | {"output": output}, brief=brief)


async def write_out(path: Path, output: Any, values: Values) -> None:
    count = await write_output(path, output, values)
    say(f"Wrote {'the output' if count is None else counted(count, 'row')} to {path}")
