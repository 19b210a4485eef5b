"""`chainstay once`. Keys are in the blob store, so it needs no Temporal."""

from pathlib import Path

import click

from chainstay.cli.common import asynchronous, counted, flows_option, json_option, load_settings, say

_system_option = click.option("--system", help="The system or address whose keys are meant, if the step has several.")


@click.group()
def once() -> None:
    """See, drop and move the keys that `once` remembers."""


@once.command("list")
@click.argument("flow", required=False)
@click.argument("step", required=False)
@flows_option
@json_option
@asynchronous
async def list_keys(flow: str | None, step: str | None, flows: Path | None, as_json: bool) -> None:
    """Count the keys of each step and system. With FLOW, list each key."""
    from chainstay.cli.output.reports import print_table
    from chainstay.cli.output.results import print_json
    from chainstay.cli.servers import Servers
    from chainstay.runs import once
    from chainstay.storage.blobs import Blobs

    settings = load_settings(flows=flows)
    blobs = Blobs.of(settings)
    sets = await once.key_sets(blobs, Servers(settings).catalog.flows().values())
    lines: list[dict[str, object]] = []
    for each in sets:
        about: dict[str, object] = {"flow": each.flow, "step": each.step, "system": each.system or None}
        if flow is None:
            lines.append(about | {"keys": len(await blobs.names(each.folder))})
        elif each.flow == flow and step in (None, each.step):
            keys = [record async for _, record in once.records(blobs, each)]
            for record in sorted(keys, key=lambda record: record.get("key", "")):
                lines.append(
                    about | {"key": record.get("key") or None, "state": once.state_of(record), "run": record.get("run")}
                )
    if as_json:
        print_json(lines)
    elif lines:
        print_table(
            [[name.upper() for name in lines[0]], *([str(cell or "-") for cell in line.values()] for line in lines)]
        )
    else:
        say("There are no keys to list.")


@once.command()
@click.argument("flow")
@click.argument("step")
@click.argument("keys", metavar="[KEY]...", nargs=-1)
@click.option("--all", "every", is_flag=True, help="Drop every key of the step.")
@_system_option
@asynchronous
async def forget(flow: str, step: str, keys: tuple[str, ...], every: bool, system: str | None) -> None:
    """Drop keys, so that the next run makes their calls again."""
    from chainstay.runs import once
    from chainstay.storage.blobs import Blobs

    if bool(keys) == every:
        raise click.UsageError("Name the keys to drop, or give --all.")
    blobs = Blobs.of(load_settings())
    count = await once.forget(blobs, await once.one_set(blobs, flow, step, system), None if every else keys)
    say(f"Dropped {counted(count, 'key')} of {flow} {step}. The next run makes those calls again.")


@once.command()
@click.argument("flow")
@click.argument("step")
@click.option(
    "--from", "old", metavar="SYSTEM", help="The system or address that has the keys.  [default: the only one]"
)
@click.option("--to", "new", metavar="SYSTEM", help="The system or address that gets them.")
@click.option("--to-flow", metavar="FLOW", help="The flow's new name.")
@click.option("--to-step", metavar="STEP", help="The step's new id.")
@asynchronous
async def move(
    flow: str, step: str, old: str | None, new: str | None, to_flow: str | None, to_step: str | None
) -> None:
    """Hand a step's keys to a renamed step or a moved server."""
    from chainstay.runs import once
    from chainstay.storage.blobs import Blobs

    if not (new or to_flow or to_step):
        raise click.UsageError("Say where the keys go, with --to, --to-flow or --to-step.")
    blobs = Blobs.of(load_settings())
    keys = await once.one_set(blobs, flow, step, old and old.rstrip("/"))
    flow, step, system = to_flow or flow, to_step or step, (new or keys.system).rstrip("/")
    count = await once.move(blobs, keys, flow, step, system)
    say(f"Moved {counted(count, 'key')} to {flow} {step}{system and f', against {system}'}.")
