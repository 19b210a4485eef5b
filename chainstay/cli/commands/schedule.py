"""`chainstay schedule`."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from chainstay.cli.common import (
    asynchronous,
    connected_quietly,
    connections_option,
    counted,
    flows_option,
    is_configured,
    json_option,
    load_settings,
    printable,
    say,
)
from chainstay.cli.inputs import input_options, read_input

if TYPE_CHECKING:
    from chainstay.operations.schedules import Scheduled


@click.group()
def schedule() -> None:
    """Start flows on the deployed workers at set times."""


@schedule.command()
@click.argument("name")
@click.option("--cron", metavar="EXPR", help="When, such as '0 9 * * MON-FRI'.")
@click.option("--every", metavar="DURATION", help="How often, such as 10m.")
@click.option("--timezone", default="UTC", show_default=True, help="The zone of --cron, such as Europe/Berlin.")
@click.option("--id", "schedule_id", help="Tells two schedules of one flow apart.  [default: NAME]")
@click.option("--allow-overlap", is_flag=True, help="Start a run even if the one before has not ended.")
@input_options
@flows_option
@connections_option
@asynchronous
async def add(
    name: str,
    cron: str | None,
    every: str | None,
    timezone: str,
    schedule_id: str | None,
    allow_overlap: bool,
    input_json: str | None,
    pairs: tuple[str, ...],
    flows: Path | None,
    connections: Path | None,
) -> None:
    """Schedule the flow NAME."""
    from chainstay.flow.fields import seconds

    if (cron is None) == (every is None):
        raise click.UsageError("Give either --cron or --every.")
    try:
        interval = None if every is None else seconds(every)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--every") from None
    settings = load_settings(flows=flows, connections=connections)
    async with connected_quietly(settings) as runs:
        from chainstay.engine.launches import checked_input, split_rows
        from chainstay.operations import schedules

        flow = runs.runtime.catalog.named(name) if settings.flows.is_dir() else None
        given = read_input(input_json, pairs, flow)
        if flow:
            rest, rows = split_rows(flow, given)
            checked_input(flow, rest, has_rows=rows is not None)
        timetable = schedules.Timetable(flow=name, cron=cron, every=interval, timezone=timezone, overlap=allow_overlap)
        say(f"Scheduled {_describe(await schedules.add(runs, schedule_id or name, timetable, given))}")
        if not flow:
            say(f"The flow's name and input were not checked, as there is no folder {settings.flows} here.")
        if every and timezone != "UTC":
            say("--every counts from midnight UTC on 1 January 1970, in any zone. For a local time, use --cron.")
        if not await runs.is_served(settings.task_queue):
            embedded = " The embedded Temporal server stops when no command is using it." * (not is_configured())
            say(f"No worker is up.{embedded} Nothing will run unless `chainstay worker` is kept running.")


@schedule.command("list")
@json_option
@asynchronous
async def list_schedules(as_json: bool) -> None:
    """Show the schedules, and any run that holds one up."""
    async with connected_quietly() as runs:
        from chainstay.json_values import dumps
        from chainstay.operations.schedules import all_schedules

        found = await all_schedules(runs)
    if as_json:
        click.echo(dumps([each.model_dump(mode="json") for each in found]))
    elif found:
        click.echo(printable("\n".join(map(_describe, found))))
    else:
        say("There are no schedules.")


@schedule.command()
@click.argument("name")
@asynchronous
async def remove(name: str) -> None:
    """Remove a schedule. Runs that it has started carry on."""
    async with connected_quietly() as runs:
        from chainstay.operations import schedules

        removed = await schedules.remove(runs, name)
    say(" ".join([f"Removed the schedule {name}.", *(f"The run {run} carries on." for run in removed.running)]))


def _describe(found: "Scheduled") -> str:
    from chainstay.cli.output.wording import command
    from chainstay.words import duration

    when = f"every {duration(found.every)}" if found.every else f"at '{found.cron}' {found.timezone}"
    coming = "It is paused." if found.paused else f"Next: {_local(found.next_run_at)}."
    lines = [f"{found.id}: runs {found.flow} {when}. {coming}"]
    if held := found.held_up_by:
        waits = ", ".join(f"{wait.kind} at {wait.step}" for wait in held.waiting)
        lines.append(f"Held up by a waiting run ({waits}). See `{command('status', held.run)}`.")
    elif found.last_run:
        lines.append(f"Last run: {found.last_run}{', still running' * (found.last_run in found.running)}.")
    if found.skipped:
        lines.append(f"{counted(found.skipped, 'start')} skipped so far, so that runs do not overlap.")
    return "\n  ".join(lines)


def _local(time: datetime | None) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S %Z}" if time else "never"
