"""The commands that look at runs. None of them needs a worker."""

from pathlib import Path

import click

from chainstay.cli.common import asynchronous, connected_quietly, is_configured, json_option, load_settings, say
from chainstay.cli.options import OutputOptions, out_option, run_argument
from chainstay.errors import ChainstayError


@click.command()
@click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True, help="How many to list.")
@click.option(
    "--status", type=click.Choice(["running", "waiting", "completed", "failed", "cancelled"]), help="Only these."
)
@json_option
@asynchronous
async def runs(limit: int, status: str | None, as_json: bool) -> None:
    """List runs, newest first."""
    async with connected_quietly() as found:
        from chainstay.cli.output.reports import list_runs

        await list_runs(found, limit, status, as_json=as_json)


@click.command()
@run_argument
@out_option
@click.option("--step", metavar="ID", help="The step whose rows --out takes.")
@json_option
@asynchronous
async def status(run_id: str, out: Path | None, step: str | None, as_json: bool) -> None:
    """Show a run, or export its rows so far."""
    if step and not out:
        raise click.UsageError("--step chooses the rows for --out, so give that too.")
    async with connected_quietly() as found:
        from chainstay.cli.follow_run import warn_if_unserved
        from chainstay.cli.output.reports import show_status

        await show_status(found, run_id, out, step, as_json=as_json)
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


@click.command()
@json_option
def ui(as_json: bool) -> None:
    """Keep Temporal's web UI open, until Ctrl-C."""
    import json
    import signal
    from contextlib import suppress

    from chainstay.dev_server.embedded import EmbeddedServer

    if is_configured():
        message = "Temporal's settings name a server of your own, so use its web UI. `ui` is for the embedded one."
        raise ChainstayError("invalid_input", message)
    with EmbeddedServer(load_settings().private_folder(""), say) as server, suppress(KeyboardInterrupt):
        server.announce()
        found = server.wait()
        click.echo(json.dumps({"address": found.address, "ui": found.ui_url}) if as_json else found.ui_url)
        say("It stays up until you press Ctrl-C.")
        while True:
            signal.pause()
