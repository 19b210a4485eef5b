"""`run` and `start`. `start_run.py` does the work, and is imported once Temporal is starting."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from chainstay.cli.common import (
    asynchronous,
    connected_quietly,
    connections_option,
    flows_option,
    json_option,
    load_settings,
)
from chainstay.cli.inputs import input_options
from chainstay.cli.options import OutputOptions, StartOptions, out_option, wait_option, yes_option

if TYPE_CHECKING:
    from chainstay.engine.runtime import Runtime

_LONGEST_ID = 200


def _run_options(command: Callable[..., None]) -> Callable[..., None]:
    table = click.Path(exists=True, dir_okay=False, path_type=Path)
    options: list[Callable[[Any], Any]] = [
        input_options,
        click.option("--rows", type=table, help="The table that the flow sees as `rows`."),
        click.option("--sheet", help="The sheet of an .xlsx table.  [default: the first]"),
        click.option("--encoding", metavar="NAME", help="The table's encoding, such as cp1250.  [default: detected]"),
        click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, if cells leave it open."),
        click.option("--dates", type=click.Choice(["dmy", "mdy"]), help="Day or month first, if cells leave it open."),
        click.option("--totals", type=click.Choice(["keep", "drop"]), help="What to do with rows that may be totals."),
        click.option("--hidden", type=click.Choice(["keep", "drop"]), help="What to do with a sheet's hidden cells."),
        click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Take only the first N rows."),
        out_option,
        click.option("--dry-run", is_flag=True, help="Check and show the calls, but send no write and no prompt."),
        yes_option,
        click.option("--id", "run_id", metavar="ID", help="The run's id. One used before gives that run."),
        json_option,
        connections_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@click.argument("flow")
@_run_options
@flows_option
@asynchronous
async def run(flow: str, flows: Path | None, connections: Path | None, **options: Any) -> int:
    """Run a flow here, on a worker of its own. FLOW is its file or its name."""
    asked, wanted = _split(**options)
    file = Path(flow)
    if file.is_dir() or not file.exists():
        from chainstay.cli.servers import find_flow

        file = find_flow(flow, load_settings(flows=flows, connections=connections))
    settings = load_settings(flows=file.resolve().parent, connections=connections)

    def check(runtime: "Runtime") -> None:
        from chainstay.cli.start_run import warm_up

        warm_up(runtime.catalog.at(file))

    async with connected_quietly(settings, check) as runs:
        from chainstay.cli.start_run import run_here

        return await run_here(runs, file, asked, wanted)


@click.command()
@click.argument("name")
@_run_options
@flows_option
@wait_option
@asynchronous
async def start(name: str, flows: Path | None, connections: Path | None, wait: bool, **options: Any) -> int:
    """Start a flow on the deployed workers."""
    asked, wanted = _split(**options)
    async with connected_quietly(load_settings(flows=flows, connections=connections)) as runs:
        from chainstay.cli.start_run import start_deployed

        return await start_deployed(runs, name, asked, wanted, wait=wait)


def _split(out: Path | None, as_json: bool, yes: bool, **options: Any) -> tuple[StartOptions, OutputOptions]:
    asked = StartOptions(**options)
    for option in ("limit", "sheet", "encoding", "decimal", "dates", "totals", "hidden"):
        if options[option] and not asked.rows:
            raise click.UsageError(f"--{option} applies to the table given with --rows, and there is none.")
    if out and asked.rows and out.exists() and out.samefile(asked.rows):
        raise click.UsageError("--out would overwrite the table given with --rows. Name another file.")
    name = asked.run_id
    if name is not None and not (0 < len(name.encode(errors="replace")) <= _LONGEST_ID and name.isprintable()):
        raise click.UsageError(f"--id takes from 1 to {_LONGEST_ID} printable characters.")
    return asked, OutputOptions(out, as_json, yes)
