"""Starts a run, here or on the deployed workers."""

import asyncio
import threading
from contextlib import aclosing, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from chainstay.cli import continue_run
from chainstay.cli.check_flow import find_problems, scripts_of
from chainstay.cli.common import say
from chainstay.cli.follow_run import Follower, leave_to_workers
from chainstay.cli.inputs import read_input
from chainstay.cli.options import OutputOptions, StartOptions, approver
from chainstay.cli.output.wording import command
from chainstay.cli.servers import Servers
from chainstay.clients.tables import read_rows
from chainstay.engine.launches import checked_input, split_rows
from chainstay.errors import ChainstayError
from chainstay.flow.model import Flow
from chainstay.formats.native import restore_flow
from chainstay.protocol.messages import Options
from chainstay.runs.control import Runs, new_run_id
from chainstay.runs.handle import RunHandle, View
from chainstay.runs.hosts import Host, describe_host
from chainstay.templates.render import literal
from chainstay.worker import RUN_QUEUE

_BEGIN_SECONDS = 3.0


def warm_up(flow: Flow) -> None:
    """Imports the MCP SDK while the command waits for Temporal."""
    if any(step.connections_used() for step in flow.steps):
        threading.Thread(target=import_module, args=["chainstay.clients.mcp.session"], name="import-mcp").start()


async def run_here(runs: Runs, file: Path, asked: StartOptions, wanted: OutputOptions) -> int:
    catalog = runs.runtime.catalog
    flow = catalog.at(file)
    given = read_input(asked.input_json, asked.pairs, flow)
    if view := await _existing(runs, flow, given, asked):
        return await continue_run.resume(runs, view, wanted, wait=True)
    checked_input(flow, split_rows(flow, given)[0], has_rows=bool(asked.rows) or split_rows(flow, given)[1] is not None)
    # Or a slip in a late script would be found after the writes before it.
    has_scripts = any(script for each in catalog.with_sub_flows(flow).values() for script in scripts_of(each))
    if has_scripts and (problems := await find_problems(Servers(runs.runtime.settings), file)):
        raise ChainstayError("invalid_flow", "\n".join(problems))
    for note in flow.notes:
        say(note)
    return await _host(runs, flow, given, asked, asked.run_id or new_run_id(flow.name), wanted)


async def call_here(
    runs: Runs, connection: str, tool: str, arguments: Any, timeout: float | None, wanted: OutputOptions
) -> int:
    runtime, run_id = runs.runtime, new_run_id("call")
    name, spec = Servers(runtime.settings).find(connection)
    step = {"id": "call", "type": "mcp_call", "connection": literal(name), "tool": literal(tool), "timeout": timeout}
    written = {"name": "call", "steps": [step | {"arguments": "{{ input }}"}], "connections": {}}
    if runtime.catalog.connections().connections.get(name) != spec:  # Otherwise the file's edits stay in force.
        written["connections"] = {name: spec.model_dump(mode="json", exclude_unset=True)}
    runtime.secrets.learn(written)
    flow = restore_flow(runtime.secrets.lift(written, run_id), runtime.specs)
    warm_up(flow)
    return await _host(runs, flow, arguments, StartOptions(), run_id, wanted)


async def _host(runs: Runs, flow: Flow, given: Any, asked: StartOptions, run_id: str, wanted: OutputOptions) -> int:
    host = describe_host(runs.runtime.settings)
    options = Options(approved_by=approver(wanted.yes), dry_run=asked.dry_run, host=host)

    async def begin() -> None:
        handle = await _start(runs, flow, given, asked, id=run_id, task_queue=RUN_QUEUE + run_id, options=options)
        say(f"Run {run_id} {'started' if handle.started else 'exists already'}.")

    return await Follower(runs, run_id, wanted).follow(host=Host(RUN_QUEUE + run_id), first=begin)


async def start_deployed(runs: Runs, name: str, asked: StartOptions, wanted: OutputOptions, *, wait: bool) -> int:
    flow = runs.runtime.catalog.flows().get(name)
    given = read_input(asked.input_json, asked.pairs, flow)
    if view := await _existing(runs, name, given, asked):
        if wait or wanted.out:
            return await continue_run.resume(runs, view, wanted, wait=True)
        return await leave_to_workers(runs, view.record.id, wanted, wait=False)
    if flow and not (isinstance(given, dict) and "rows" in given):
        checked_input(flow, given, has_rows=bool(asked.rows))
    options = Options(approved_by=approver(wanted.yes), dry_run=asked.dry_run) if wanted.yes or asked.dry_run else None
    handle = await _start(runs, name, given, asked, id=asked.run_id, options=options)
    if not wait and not flow and await runs.is_served(runs.runtime.settings.task_queue):
        await _check_begun(handle)
    hint = "" if wait or wanted.out else f" To follow it: {command('watch', handle.id)}"
    say(f"Run {handle.id} started.{hint}")
    return await leave_to_workers(runs, handle.id, wanted, wait=wait)


async def _start(runs: Runs, flow: str | Flow, given: Any, asked: StartOptions, **how: Any) -> RunHandle:
    rows = None
    if asked.rows:
        columns = (flow if isinstance(flow, Flow) else runs.runtime.catalog.named(flow)).columns
        options = {name: getattr(asked, name) for name in ("encoding", "decimal", "dates", "totals", "hidden")}
        rows = read_rows(asked.rows, asked.sheet, columns=columns, note=say, **options)
    return await runs.start(flow, given, rows=rows, limit=asked.limit, **how)


async def _existing(runs: Runs, flow: str | Flow, given: Any, asked: StartOptions) -> View | None:
    if not (asked.run_id and await runs.get(asked.run_id).exists()):
        return None
    view = await runs.get(asked.run_id).view()
    dry = bool(view.run and view.run.options.dry_run)
    # Its result would pass for that of what was asked, and a dry run must not set real writes going.
    if view.record.flow != (flow if isinstance(flow, str) else flow.name) or dry != asked.dry_run:
        kind = f"{'dry ' * dry}run of {view.record.flow}"
        raise ChainstayError("invalid_input", f"The id {asked.run_id} belongs to a {kind}. Choose another.")
    await _start(runs, flow, given, asked, id=asked.run_id)  # It starts nothing, and refuses other rows or input.
    say(f"Run {asked.run_id} exists already, with the flow that it began with. No other was started.")
    return view


async def _check_begun(handle: RunHandle) -> None:
    """Only the workers know this flow, so only they can say that its name or input is wrong."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_BEGIN_SECONDS), aclosing(handle.follow()) as views:
            async for view, _ in views:
                if view.run:
                    return
                if view.record.error:
                    raise ChainstayError("invalid_input", view.record.error.message)
