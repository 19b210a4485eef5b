"""`chainstay state`. A flow's state is in the blob store, so it needs no Temporal."""

from pathlib import Path
from typing import Any

import click

from chainstay import exact_json
from chainstay.cli.common import asynchronous, flows_option, json_option, load_settings, say
from chainstay.cli.inputs import with_pairs
from chainstay.errors import ChainstayError, suggest


@click.command()
@click.argument("flow")
@click.option("--set", "pairs", metavar="NAME=VALUE", multiple=True, help="Set a value, given as JSON or as text.")
@click.option("--clear", metavar="[NAME]", is_flag=False, flag_value="", multiple=True, help="Drop a value, or all.")
@flows_option
@json_option
@asynchronous
async def state(flow: str, pairs: tuple[str, ...], clear: tuple[str, ...], flows: Path | None, as_json: bool) -> None:
    """Show, set or clear what a flow remembers from one run to the next."""
    from chainstay.cli.output.results import print_json
    from chainstay.cli.servers import Servers
    from chainstay.storage import flow_state
    from chainstay.storage.blobs import Blobs

    settings = load_settings(flows=flows)
    blobs, catalog = Blobs.of(settings), Servers(settings).catalog
    if Path(flow).is_file():
        flow = catalog.at(Path(flow)).name
    known, found = catalog.flows(), await flow_state.read(blobs, flow)
    if known and flow not in known and not found.values:
        raise ChainstayError("invalid_input", f"There is no flow {flow!r}. {suggest(flow, known, 'flows')}")
    changes: dict[str, Any] = dict.fromkeys(found.values if "" in clear else clear)
    changes |= with_pairs({}, pairs, exact_json.parsed_or_text)
    names = {*found.values, *(known[flow].remember if flow in known else ())}
    for name in changes.keys() - names if names else ():
        message = f"{flow} remembers no {name!r}, so nothing changed. {suggest(name, sorted(names), 'names')}"
        raise ChainstayError("invalid_input", message)
    if changes:
        await flow_state.write(blobs, flow_state.Change(flow=flow, order=found.order, values=changes))
        found = await flow_state.read(blobs, flow)
    if not (found.values or as_json):
        say(f"{flow} remembers nothing.")
    print_json(found.values)
