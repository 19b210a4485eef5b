"""The commands that look at runs. None of them needs a worker."""

from pathlib import Path

import click

from chainstay.cli.common import asynchronous, connected_quietly, json_option
from chainstay.cli.options import OutputOptions, out_option, run_argument


@click.command()
@click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True, help="How many to list.")
@click.option(
    "--status", type=click.Choice(["running", "waiting", "completed", "failed", "cancelled"]), help="Only these."
)
@click.option("--flow", metavar="NAME", help="Only runs of this flow.")
@click.option("--since", metavar="TIME", help="Only those started since then: 90m, 2d, or a date such as 2027-01-31.")
@json_option
@asynchronous
async def runs(limit: int, status: str | None, flow: str | None, since: str | None, as_json: bool) -> None:
    """List runs, newest first."""
    async with connected_quietly() as found:
        from chainstay.cli.output.reports import list_runs
        from chainstay.runs.listing import RunFilter, moment

        await list_runs(found, RunFilter(flow, status, moment(since) if since else None), limit, as_json=as_json)


@click.command()
@run_argument
@out_option
@click.option("--step", metavar="ID", help="Give this step's output, or its rows so far.")
@json_option
@asynchronous
async def status(run_id: str, out: Path | None, step: str | None, as_json: bool) -> None:
    """Show a run or a step's output, or export rows."""
    async with connected_quietly() as found:
        from chainstay.cli.follow_run import warn_if_unserved
        from chainstay.cli.output.reports import show_status, show_step

        if step:
            await show_step(found, run_id, step, out, as_json=as_json)
            return
        await show_status(found, run_id, out, as_json=as_json)
        if not as_json:
            await warn_if_unserved(found, await found.get(run_id).view())


@click.command()
@run_argument
@out_option
@json_option
@asynchronous
async def watch(run_id: str, out: Path | None, as_json: bool) -> int:
    """Follow a run, with its streamed text."""
    async with connected_quietly() as found:
        from chainstay.cli.follow_run import Follower, warn_if_unserved

        await warn_if_unserved(found, await found.get(run_id).view())
        return await Follower(found, run_id, OutputOptions(out, as_json)).follow(ask=False)


@click.command()
@run_argument
@click.option("--waiting", is_flag=True, help="Only the calls that wait for a person.")
@out_option
@json_option
@asynchronous
async def audit(run_id: str, waiting: bool, out: Path | None, as_json: bool) -> None:
    """List every call and decision of a run."""
    async with connected_quietly() as found:
        from chainstay.cli.output.reports import show_audit

        await show_audit(found, run_id, out, waiting=waiting, as_json=as_json)
