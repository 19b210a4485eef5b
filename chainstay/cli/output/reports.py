"""What `runs`, `status` and `audit` print."""

import sys
import textwrap
from collections.abc import AsyncIterator, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from chainstay.cli.common import counted, printable, say
from chainstay.cli.output.results import print_json, print_record, write_out
from chainstay.cli.output.wording import describe_end, describe_step, describe_waits
from chainstay.errors import ChainstayError
from chainstay.json_values import as_text, dumps
from chainstay.protocol.record import Record, StepRecord
from chainstay.runs.audit import audit
from chainstay.runs.control import Runs
from chainstay.runs.exports import write_lines
from chainstay.runs.listing import RunFilter, row_counts, seconds_taken
from chainstay.runs.steps import step_output
from chainstay.words import duration


async def list_runs(runs: Runs, wanted: RunFilter, limit: int, *, as_json: bool) -> None:
    listed = (await runs.listing(wanted).page(limit + 1)).runs
    if len(listed) > limit:
        say(f"These are the newest {limit:,}. --limit shows more.")
    # Temporal lists the open ones first.
    records = sorted((each.record for each in listed[:limit]), key=lambda record: record.started_at, reverse=True)
    if as_json:
        print_json([_summary(record) for record in records])
    elif records:
        print_table([("RUN", "FLOW", "STATUS", "STARTED", "DURATION", "ROWS", "ERROR"), *map(_summary_line, records)])
    else:
        say("There are no runs to list.")


def _summary(record: Record) -> dict[str, Any]:
    figures = {"seconds": round(seconds_taken(record), 3), "rows": row_counts(record)}
    return record.model_dump(exclude={"output", "steps"}) | figures


def _summary_line(record: Record) -> tuple[str, ...]:
    counts, error = row_counts(record), record.error if record.status == "failed" else None
    rows = f"{counts.succeeded:,} succeeded" + f", {counts.failed:,} failed" * bool(counts.failed) if counts else ""
    said = f"{error.code}: {textwrap.shorten(error.message[:1000], 80, placeholder='…')}" if error else ""
    when = (_local(record.started_at), duration(seconds_taken(record)))
    return record.id, record.flow, record.status, *when, rows, said


async def show_step(runs: Runs, run_id: str, step: str, out: Path | None, *, as_json: bool) -> None:
    handle = runs.get(run_id)
    view = await handle.view()
    if view.run is None:
        raise ChainstayError("invalid_input", f"{run_id} has not begun its steps, so {step} has no output.")
    record, values = view.record.steps.get(step, StepRecord()), runs.runtime.values(view.run)
    output = await values.unpack(await step_output(runs.runtime, view.run, step, record))
    if out and output is None:
        message = f"The step {step} has not reached a table or an output, so there is nothing to write."
        raise ChainstayError("invalid_input", message)
    if out:
        await write_out(out, output, values)
        if as_json:
            print_record(view.record, await handle.output(view), brief=True)
        return
    if not as_json or record.status != "completed":
        details = describe_step(record)
        say(
            f"{step}: {record.status}{details and f' ({details})'}{f'. {record.error.message}' if record.error else ''}"
        )
    print_json(output, brief=not as_json)


async def show_status(runs: Runs, run_id: str, out: Path | None, *, as_json: bool) -> None:
    handle = runs.get(run_id)
    view = await handle.view()
    record = view.record
    output = await handle.output(view) if out or as_json else None
    if out:
        whole = record.status == "completed"
        rows = output if whole else await handle.rows_so_far(view)
        if view.run is None or (rows is None and not whole):
            message = f"{run_id} is {record.status}, and has not reached a table, so there are no rows to write."
            raise ChainstayError("invalid_input", message)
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
        say(f"Wrote {counted(await write_lines(out, lines()), 'line')} to {out}")
    elif as_json:
        opening = b"["
        async for line in lines():
            sys.stdout.buffer.write(opening + b"\n" + printable(dumps(line).decode()).encode())
            opening = b","
        sys.stdout.buffer.write(b"[]\n" if opening == b"[" else b"\n]\n")
    else:
        async for line in lines():
            _print(_describe(line))


def _describe(line: dict[str, Any]) -> str:
    place = line["step"] + (f" row {'.'.join(map(str, [*line['outer_rows'], line['row']]))}" if line.get("row") else "")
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
            f"in one call for {counted(line['chunk']['rows'], 'row')}" if line["chunk"] else "",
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
