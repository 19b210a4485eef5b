"""What `runs`, `status` and `audit` print."""

import asyncio
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import click

from chainstay.cli.common import counted, printable, say
from chainstay.cli.output.results import print_json, print_record, write_out
from chainstay.cli.output.wording import describe_end, describe_step, describe_waits
from chainstay.clients.tables import write_rows
from chainstay.errors import ChainstayError
from chainstay.json_values import as_text, dumps, loads
from chainstay.protocol.record import Record
from chainstay.runs.audit import audit
from chainstay.runs.control import Runs


async def list_runs(runs: Runs, limit: int, status: str | None, *, as_json: bool) -> None:
    records: list[Record] = []
    async for record in runs.recent():
        if status in (None, record.status):
            if len(records) == limit:
                say(f"These are the newest {limit:,}. --limit shows more.")
                break
            records.append(record)
    records.sort(key=lambda record: record.started_at, reverse=True)  # Temporal lists the open ones first.
    if as_json:
        print_json([record.model_dump(exclude={"output", "steps"}) for record in records])
    elif records:
        rows = [(each.id, each.flow, each.status, _local(each.started_at)) for each in records]
        print_table([("RUN", "FLOW", "STATUS", "STARTED"), *rows])
    else:
        say("There are no runs to list.")


async def show_status(runs: Runs, run_id: str, out: Path | None, step: str | None, *, as_json: bool) -> None:
    handle = runs.get(run_id)
    view = await handle.view()
    record = view.record
    output = await handle.output(view) if out or as_json else None
    if out:
        whole = record.status == "completed" and step is None
        rows = output if whole else await handle.rows_so_far(view, step)
        if view.run is None or (rows is None and not whole):
            what = f"The step {step}" if step else f"{run_id} is {record.status}, and"
            raise ChainstayError("invalid_input", f"{what} has not reached a table, so there are no rows to write.")
        await write_out(out, rows, runs.runtime.values(view.run))
    if as_json:
        print_record(record, output, brief=bool(out))
        return
    _print(f"{record.id}: {record.status} (flow {record.flow}, started {_local(record.started_at)})")
    _print(*_aligned([("", name, each.status, describe_step(each)) for name, each in record.steps.items()]))
    _print(*([f"Held: {record.held}"] if record.held else []))
    _print(*(f"{name}: {note}" for name, each in record.steps.items() for note in each.notes))
    _print(*(describe_end(record) if view.ended else describe_waits(record, [])))


async def show_audit(runs: Runs, run_id: str, out: Path | None, *, waiting: bool, as_json: bool) -> None:
    run = (await runs.get(run_id).view()).run

    async def lines() -> AsyncIterator[dict[str, Any]]:
        if run:
            async for line in audit(runs.runtime.blobs, run, waiting=waiting):
                yield line

    if out:
        say(f"Wrote {counted(await _export(out, lines()), 'line')} to {out}")
    elif as_json:
        opening = b"["
        async for line in lines():
            sys.stdout.buffer.write(opening + b"\n" + printable(dumps(line).decode()).encode())
            opening = b","
        sys.stdout.buffer.write(b"[]\n" if opening == b"[" else b"\n]\n")
    else:
        async for line in lines():
            _print(_describe(line))


async def _export(path: Path, lines: AsyncIterator[dict[str, Any]]) -> int:
    """Through a spool, since the columns are known only at the end and there may be a million lines."""
    columns: dict[str, Any] = {}
    with TemporaryFile() as spool:
        async for line in lines:
            columns |= line
            spool.write(dumps(line) + b"\n")
        spool.seek(0)
        return await asyncio.to_thread(write_rows, path, map(loads, spool), list(columns))


def _describe(line: dict[str, Any]) -> str:
    place = line["step"] + (f" row {line['row']}" if line.get("row") else "")
    reason = f": {line['reason']}" if line["reason"] else ""
    decided = f"{line['decision'] or 'approve'} by {line['decided_by']}{reason}" if line["decided_by"] else ""
    if line["kind"] == "decision":
        parts = [decided, counted(line["calls"], "call")]
    else:
        call = " ".join(filter(None, map(as_text, (line["connection"], line["tool"], line["arguments"]))))
        attempts = counted(line["attempts"], "attempt") if line["attempts"] > 1 else ""
        parts = [
            call,
            line["outcome"],
            "found by `confirm`" * line["confirmed"],
            attempts,
            decided,
            line["error"] or "",
        ]
    return "  ".join([_local(line["time"]), place, *filter(None, parts)]).replace("\n", " ")


def _local(time: str) -> str:
    return f"{datetime.fromisoformat(time).astimezone():%Y-%m-%d %H:%M:%S}"


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def print_table(rows: Sequence[Sequence[str]]) -> None:
    _print(*_aligned(rows))


def _print(*lines: str) -> None:
    for line in lines:
        click.echo(printable(line))
