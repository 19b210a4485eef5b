"""One run: how it stands, its graph and timeline, and the part of it that has been chosen."""

import asyncio
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from chainstay.protocol.messages import Run
from chainstay.runs import family
from chainstay.runs.calls import Attempt, attempts_of
from chainstay.runs.dry_runs import real_id
from chainstay.runs.handle import View
from chainstay.runs.hosts import is_hosted, served_by
from chainstay.runs.steps import latest_calls
from chainstay.runs.waits import awaited_events, decisions_of, rows_decided
from chainstay.storage.blobs import STORE_ERRORS
from chainstay.web.console import PATIENCE, Console, console_of
from chainstay.web.drawing import Timeline, lay_out
from chainstay.web.pages.run_parts import chosen_part
from chainstay.web.responses import page

_LISTED = 20
_STEPS_DRAWN = 200


async def run(request: Request) -> Response:
    console = console_of(request)
    view = await console.runs.get(request.path_params["run"]).view()
    record = view.record
    shown: dict[str, Any] = {"view": view, "record": record, "run": view.run, "stalled": await _stalled(console, view)}
    shown |= {"can_resume": console.resumer is not None, "timeline": Timeline(record), "listed": _LISTED}
    shown["parent"] = await family.parent_of(console.runs, view)
    shown["outermost"] = await family.outermost(console.runs, view)
    shown["sub_flows"] = await family.sub_flows_of(console.runs, view, _LISTED)
    try:
        shown |= await _details(request, view, view.run) if view.run else {}
    except STORE_ERRORS as error:  # The record is in Temporal, and may say why the store is away.
        shown["unreadable"] = console.runs.runtime.secrets.redact(str(error))
    return page(request, "run", refresh=0 if view.ended else 3 if view.needs_a_person else 1, **shown)


async def _details(request: Request, view: View, run: Run) -> dict[str, Any]:
    """What comes from the blob store."""
    runs = console_of(request).runs
    flow = (await runs.runtime.definitions.of(run)).flow
    real = real_id(run) if run.options.dry_run else None
    return {
        "flow": flow,
        "graph": lay_out(flow) if len(flow.steps) <= _STEPS_DRAWN else None,
        "attempts": await _attempts(console_of(request), view, run),
        "part": await chosen_part(request, view, run),
        "awaited": await awaited_events(runs, view, PATIENCE),
        "decided": [(each, rows_decided(each)) for each in await decisions_of(runs.runtime.blobs, run, _LISTED)],
        "real": real if real and await runs.get(real).exists() else None,
    }


async def _attempts(console: Console, view: View, run: Run) -> dict[str, list[Attempt]]:
    """The attempts of each single call that has taken, or may be taking, more than one."""
    runtime, steps = console.runs.runtime, view.record.steps
    specs = (await runtime.definitions.of(run)).steps
    tried = (name for name, step in steps.items() if step.attempts > 1 or step.status == "running")
    names = [name for name in tried if not specs[name].is_table][:_LISTED]
    found = await asyncio.gather(*(latest_calls(runtime, run, name, steps[name]) for name in names))
    return {each.step.id: attempts_of(each.entry) for each in found if each and each.entry and "setbacks" in each.entry}


async def _stalled(console: Console, view: View) -> str | None:
    """The command that the run needs in order to go on, if it may have no worker."""
    if view.ended or view.needs_a_person or view.task_queue == console.task_queue:
        return None
    if is_hosted(view):
        is_part = view.run and view.run.options.depth
        return None if is_part or (console.resumer and console.resumer.is_resuming(view.record.id)) else "resume"
    return None if await console.runs.is_served(view.task_queue) else served_by(view.task_queue)
