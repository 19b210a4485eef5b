"""The commands that read flow files, and need no Temporal."""

import json
from pathlib import Path

import click

from chainstay.cli.common import asynchronous, connections_option, counted, load_settings, say

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("files", metavar="FILE...", type=_FILE, nargs=-1, required=True)
@click.option("--live", is_flag=True, help="Also hold tools and arguments against the servers' current schemas.")
@connections_option
@asynchronous
async def check(files: tuple[Path, ...], live: bool, connections: Path | None) -> int:
    """Report every problem in flow files."""
    from chainstay.cli.check_flow import find_problems, orphaned_keys, unset_variables
    from chainstay.cli.servers import Servers

    found: dict[str, None] = {}
    for file in files:
        async with Servers(load_settings(flows=file.resolve().parent, connections=connections)) as servers:
            problems = await find_problems(servers, file, live=live)
            unset = [] if problems else unset_variables(servers, file)
            orphans = [] if problems else await orphaned_keys(servers, file)
            is_flow = not problems and file.resolve() != servers.settings.connections.resolve()
            notes = servers.catalog.at(file).notes if is_flow else []
        found |= dict.fromkeys(problems)
        if not problems:
            say("\n".join([f"{file} is valid.", *notes]))
        for line in orphans:
            say(line)
        if unset:  # No fault of the file's: the workers may have them.
            remedy = "Set each where the flow runs, or in a .env beside the connections file."
            say(f"Variables that are not set here: {', '.join(unset)}. {remedy}")
    if found:
        say("\n".join([*(line.removeprefix(f"{Path.cwd()}/") for line in found), f"{counted(len(found), 'problem')}."]))
    return 2 if found else 0


@click.command()
@click.argument("file", type=_FILE)
def graph(file: Path) -> None:
    """Print a flow as a Mermaid flowchart."""
    from chainstay.cli.output.mermaid import flowchart
    from chainstay.formats.loading import read_flow
    from chainstay.nodes import NODES

    click.echo("\n".join(flowchart(read_flow(file, NODES, load_settings().model).checked())))


@click.command()
@click.option("--markdown", is_flag=True, help="Print the node reference instead.")
def schema(markdown: bool) -> None:
    """Print the JSON Schema of a flow file, for editors."""
    from chainstay.cli.output.reference import flow_schema, node_reference

    click.echo(node_reference() if markdown else json.dumps(flow_schema(), indent=2))
