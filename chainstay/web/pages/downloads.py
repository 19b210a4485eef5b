"""Files made from a run: its input, its output, a step's, the audit, and the calls of a wait."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response

from chainstay.errors import ChainstayError
from chainstay.protocol.messages import Run
from chainstay.protocol.record import StepRecord, Wait
from chainstay.runs.audit import audit
from chainstay.runs.control import Runs
from chainstay.runs.exports import write_json, write_lines, write_output
from chainstay.runs.handle import View
from chainstay.runs.rows import StepRows, TableRows
from chainstay.runs.steps import latest_calls, step_output
from chainstay.storage.launches import launch_of
from chainstay.web.bodies import text
from chainstay.web.console import console_of
from chainstay.web.pages.run_parts import one_row, row_filter, stored_table

Write = Callable[[Path], Awaitable[object]]


async def download(request: Request) -> Response:
    runs, given = console_of(request).runs, request.query_params
    view = await runs.get(request.path_params["run"]).view()
    if view.run is None:
        raise HTTPException(404, "The run has not begun its steps, so there is nothing to download.")
    run, part = view.run, text(given, "step") or text(given, "show") or "output"

    async def write(path: Path) -> None:
        if part == "audit" and "step" not in given:
            await write_lines(path, audit(runs.runtime.blobs, run))
        else:
            await _write_part(request, view, run, path)

    return await _file(f"{run.id}-{part}", text(given, "format"), write)


async def waiting_calls(runs: Runs, waiter: Run, wait: Wait, kind: str) -> Response:
    """A sheet has a column for each argument, as the page has."""

    async def lines() -> AsyncIterator[dict[str, Any]]:
        async for line in audit(runs.runtime.blobs, waiter, waiting=True):
            if line["wait"] == wait.id and kind != "json" and isinstance(line["arguments"], dict):
                yield {f"_{name}": line[name] for name in ("row", "connection", "tool") if line[name]} | line[
                    "arguments"
                ]
            elif line["wait"] == wait.id:
                yield {name: line[name] for name in ("row", "connection", "tool", "arguments")}

    return await _file(wait.id, kind, lambda path: write_lines(path, lines()))


async def _write_part(request: Request, view: View, run: Run, path: Path) -> None:
    """A JSON file has the whole value. A sheet has its table, as the page has filtered it."""
    runs, given, wanted = console_of(request).runs, request.query_params, row_filter(request)
    runtime, values, as_json = runs.runtime, runs.runtime.values(run), path.suffix == ".json"
    rows: TableRows | None = None
    if name := text(given, "step"):
        record = view.record.steps.get(name, StepRecord())
        calls = await latest_calls(runtime, run, name, record)
        entry = calls.entry if calls else None
        if calls and calls.source is not None:
            rows = StepRows(runtime.blobs, calls, ended=record.status not in ("running", "waiting"))
            if "row" in given:
                row = await one_row(request, rows)
                entry = row.entry
                if "sent" not in given:
                    whole = {"row": row.cells, "result": entry.get("value") if entry else None}
                    return await asyncio.to_thread(write_json, path, whole)
        if "sent" in given:
            return await asyncio.to_thread(write_json, path, entry.get("request") if entry else None)
        value = None if rows and wanted else await values.unpack(await step_output(runtime, run, name, record))
    elif text(given, "show") == "input":
        launch = await launch_of(runs.runtime.blobs, run)
        value = await values.unpack(launch.rows if launch.rows and ("row" in given or not as_json) else launch.input)
    else:
        value = await runs.get(run.id).output(view)
    table = stored_table(value)
    if "row" in given and table is not None:
        row = await one_row(request, TableRows(runtime.blobs, table))
        await asyncio.to_thread(write_json, path, {"row": row.cells})
    elif wanted and (rows := rows or (None if table is None else TableRows(runtime.blobs, table))):
        await write_lines(path, rows.output(wanted), rows.table.columns)
    elif as_json:
        await asyncio.to_thread(write_json, path, value)
    else:
        await write_output(path, value if table is None else table, values)
    return None


async def _file(name: str, kind: str, write: Write) -> Response:
    if kind not in ("csv", "xlsx", "json"):
        raise ChainstayError("invalid_input", "A download's format is csv, xlsx or json.")
    folder = TemporaryDirectory()  # If the answer is never sent, it goes when this does.
    path = Path(folder.name) / f"{re.sub(r'[^A-Za-z0-9_-]+', '-', name)[-120:]}.{kind}"
    try:
        await write(path)
    except ChainstayError as error:
        folder.cleanup()
        raise ChainstayError(error.code, error.message.replace(f"{folder.name}/", "")) from None
    return FileResponse(path, filename=path.name, background=BackgroundTask(folder.cleanup))
