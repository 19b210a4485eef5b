"""The options of the commands that follow a run to its end."""

import getpass
import os
from dataclasses import dataclass
from pathlib import Path

import click

from chainstay.errors import ChainstayError


@dataclass(frozen=True)
class OutputOptions:
    """How the user wants a run to be followed and shown."""

    out: Path | None = None
    as_json: bool = False
    yes: bool = False


@dataclass(frozen=True)
class StartOptions:
    """What a run is to be started with."""

    input_json: str | None = None
    pairs: tuple[str, ...] = ()
    rows: Path | None = None
    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    dates: str | None = None
    totals: str | None = None
    hidden: str | None = None
    limit: int | None = None
    dry_run: bool = False
    run_id: str | None = None


def _checked_out(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    if path is None:
        return None
    from chainstay.clients.tables import check_format

    check_format(path)
    folder = path.resolve().parent
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        cause = "cannot be written to" if folder.is_dir() else "does not exist"
        raise ChainstayError("invalid_input", f"--out {path}: the folder {folder} {cause}. Choose another.")
    return path


out_option = click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_checked_out,
    help="Write to a .csv, .tsv, .xlsx, .json or .jsonl file.",
)
yes_option = click.option("--yes", "-y", is_flag=True, help="Approve the calls that would ask.")
wait_option = click.option("--wait", is_flag=True, help="Follow a run on the deployed workers to its end.")
run_argument = click.argument("run_id", metavar="RUN")


def user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"


def approver(yes: bool) -> str | None:
    return f"{user()} (--yes)" if yes else None
