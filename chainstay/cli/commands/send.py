"""`chainstay send`."""

import click

from chainstay.cli.common import asynchronous, connected_quietly, say
from chainstay.cli.inputs import read_json
from chainstay.cli.options import run_argument


@click.command()
@run_argument
@click.argument("event")
@click.option("--value", metavar="JSON", default="null", help="Its value as JSON, or @FILE.")
@asynchronous
async def send(run_id: str, event: str, value: str) -> None:
    """Deliver an event to a run's `wait_for`."""
    given = read_json(value, "--value")
    async with connected_quietly() as runs:
        from chainstay.cli.follow_run import warn_if_unserved
        from chainstay.cli.output.wording import command
        from chainstay.runs.events import send_event

        is_new = await send_event(runs, run_id, event, given)
        say(f"Sent {event} to {run_id}." if is_new else f"{run_id} already has {event}, so nothing changed.")
        view = await runs.get(run_id).view()
        if view.record.error:
            say(f"The run has ended. It finds the event if you carry it on: {command('retry', run_id)}")
        await warn_if_unserved(runs, view)
