"""Rewrites a file as a native flow."""

from pathlib import Path

import click

from chainstay.cli.common import load_settings, say
from chainstay.errors import ChainstayError


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Write to this new file.")
def convert(file: Path, out: Path | None) -> None:
    """Rewrite another product's file as a native flow, with ${NAME} in place of each token."""
    from chainstay.formats.loading import read_flow
    from chainstay.formats.writing import to_yaml, without_credentials
    from chainstay.nodes import NODES

    read = read_flow(file, NODES, load_settings().model)
    flow, variables = without_credentials({"name": read.checked().name, **read.native})
    needed = [f"Set {name} to the credential that was in {'.'.join(map(str, at))}." for name, at in variables.items()]
    notes = [" ".join(note.split()) for note in (*needed, *read.notes)]
    text = "".join(f"# {''.join(filter(str.isprintable, note))}\n" for note in notes) + to_yaml(flow)
    if out is None:
        click.echo(text, nl=False)
    elif out.suffix.lower() == ".json" or out.exists():
        raise ChainstayError("invalid_input", f"{out}: `convert` writes a new YAML file. Give an unused .yaml name.")
    else:
        out.write_text(text, encoding="utf-8")
    for note in notes:
        say(note)
