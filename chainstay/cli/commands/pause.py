"""`pause` and `unpause`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from chainstay.cli.common import asynchronous, connected, connections_option, flows_option, load_settings, say
from chainstay.errors import ChainstayError, suggest

if TYPE_CHECKING:
    from chainstay.engine.catalog import Catalog


@click.command()
@click.argument("connection")
@click.option("--writes", is_flag=True, help="Hold only the calls that are not read-only.")
@flows_option
@connections_option
@asynchronous
async def pause(connection: str, writes: bool, flows: Path | None, connections: Path | None) -> None:
    """Hold new calls to every connection of this name, on every worker."""
    async with connected(load_settings(flows=flows, connections=connections)) as runs:
        from chainstay.connections.pause import set_pause
        from chainstay.upgrade.pauses import end_old_pause

        await end_old_pause(runs.client, connection)
        before = await set_pause(runs.client, connection, "writes" if writes else "all")
        reads = " Its reads were paused too, and now go on." if writes and before == "all" else ""
        say(f"{'Writes to' if writes else 'Calls to'} {connection} are paused until `chainstay unpause`.{reads}")
        if connection not in (known := _names(runs.runtime.catalog)):
            say(
                f"No file here has a connection {connection!r}, so check the spelling: only a flow elsewhere that uses "
                f"this very name is held. {suggest(connection, known, 'connections')}"
            )


@click.command()
@click.argument("connection")
@flows_option
@connections_option
@asynchronous
async def unpause(connection: str, flows: Path | None, connections: Path | None) -> None:
    """Let a paused connection's calls go on."""
    async with connected(load_settings(flows=flows, connections=connections)) as runs:
        from chainstay.connections.pause import set_pause
        from chainstay.upgrade.pauses import end_old_pause

        await end_old_pause(runs.client, connection)
        if await set_pause(runs.client, connection, None):
            say(f"Calls to {connection} go on.")
        else:
            known = _names(runs.runtime.catalog)
            say(f"{connection} was not paused. {suggest(connection, known, 'connections') * (connection not in known)}")


def _names(catalog: "Catalog") -> list[str]:
    try:
        names = set(catalog.connections().connections)
    except ChainstayError:  # A broken file must not stand in the way of a pause.
        names = set()
    for flow in catalog.flows().values():
        used = (each for step in flow.steps for each in step.connections_used())
        names.update(flow.connections, (each.inline_name for each in used if not isinstance(each, str)))
    return sorted(names)
