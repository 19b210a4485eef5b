"""`chainstay prune`."""

from dataclasses import asdict

import click

from chainstay.cli.common import asynchronous, connected_quietly, json_option, printable, say


@click.command()
@click.option("--dry-run", is_flag=True, help="Say what would be removed, and remove nothing.")
@json_option
@asynchronous
async def prune(dry_run: bool, as_json: bool) -> None:
    """Remove the blobs of runs that Temporal no longer retains."""
    async with connected_quietly() as runs:
        from chainstay.json_values import dumps
        from chainstay.operations import prune as pruning

        pruned = await pruning.prune(runs.client, runs.runtime.blobs, dry_run=dry_run)
    if as_json:
        return click.echo(dumps(asdict(pruned)))
    for run_id in pruned.runs:
        click.echo(printable(run_id))
    amounts = f"runs: {len(pruned.runs):,}, blobs: {pruned.blobs:,}, {pruned.bytes / 1e6:,.1f} MB"
    say(f"{'Would remove' if dry_run else 'Removed'} from {runs.runtime.blobs.location}: {amounts}.")
    if pruned.others:
        say(f"Runs left alone, as they are not marked as this namespace's: {pruned.others:,}.")
    return None
