"""What can be done to a run: cancel it, carry it on, start what it tried out, and retry it."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from chainstay.errors import ChainstayError
from chainstay.runs.control import Runs
from chainstay.runs.dry_runs import start_for_real
from chainstay.runs.handle import View
from chainstay.runs.hosts import find_host, is_hosted
from chainstay.runs.retry import RetryPlan
from chainstay.web.bodies import number, read_form, text
from chainstay.web.console import console_of
from chainstay.web.responses import address, go_to, page


async def act(request: Request) -> Response:
    console, run_id = console_of(request), request.path_params["run"]
    async with read_form(request) as form:
        action = text(form, "do")
    if action == "start":
        dry = (await console.runs.get(run_id).view()).run
        if not (dry and dry.options.dry_run and not dry.options.depth):
            raise ChainstayError("invalid_input", f"{run_id} is not a dry run, so nothing was started.")
        return go_to(request, address("/runs/", (await start_for_real(console.runs, dry, console.task_queue)).id))
    if action not in ("cancel", "resume"):
        raise ChainstayError("invalid_input", "A run takes cancel, resume or start.")
    async with console.changing(run_id) as view:
        if view.ended:
            raise HTTPException(409, f"{run_id} is already {view.record.status}, so nothing changed.")
        if action == "cancel":
            await console.runs.get(run_id).cancel()
    return go_to(request, address("/runs/", run_id))


async def retry(request: Request) -> Response:
    """A GET shows what would be kept and redone."""
    console, run_id = console_of(request), request.path_params["run"]
    reload = "reload" in request.query_params
    if request.method != "POST":
        view = await console.runs.get(run_id).view()
        _, plan = await _plan(console.runs, view, reload, "keep")
        return page(request, "retry", record=view.record, plan=plan, reload=reload, doubts=view.record.doubts())
    async with read_form(request) as form, console.changing(run_id) as view:
        # A retry that has come and gone since the page was shown must not be followed by one that nobody asked for.
        if view.run and number(form, "generation", view.run.generation + 1) != view.run.generation + 1:
            raise HTTPException(409, f"{run_id} has been retried already, so nothing changed.")
        runs, plan = await _plan(console.runs, view, reload, text(form, "unknown") or "keep")
        await runs.retry(run_id, plan)
    return go_to(request, address("/runs/", run_id))


async def _plan(runs: Runs, view: View, reload: bool, unknown: str) -> tuple[Runs, RetryPlan]:
    if unknown not in ("keep", "skip", "resend"):
        raise ChainstayError("invalid_input", "Writes in doubt take keep, skip or resend.")
    if is_hosted(view):  # Its `.env` stays out of this process, whose own flows would otherwise see it.
        runs, _ = await find_host(runs, view, load_env=False)
    return runs, await runs.plan_retry(view.record.id, reload=reload, unknown=unknown)
