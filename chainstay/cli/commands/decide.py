"""The commands that carry a run on. `continue_run.py` does the work, and is imported once Temporal is starting."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from chainstay.cli.common import asynchronous, connected_quietly, flows_option, json_option, load_settings
from chainstay.cli.inputs import read_json
from chainstay.cli.options import OutputOptions, out_option, run_argument, user, wait_option, yes_option


def _row_numbers(_context: click.Context, _option: click.Parameter, text: str | None) -> list[tuple[int, int]] | None:
    if text is None:
        return None
    found = [re.fullmatch(r" *([0-9]{1,12}) *(?:- *([0-9]{1,12}) *)?", part) for part in text.split(",")]
    rows = [(int(each[1]), int(each[2] or each[1])) for each in found if each]
    if len(rows) < len(found) or not all(1 <= first <= last for first, last in rows):
        raise click.BadParameter("give row numbers from 1, and ranges from low to high, such as 1,4-9.")
    return rows


_request_option = click.option("--request", metavar="ID", help="The wait to settle.  [default: the oldest]")
_all_option = click.option("--all", "every", is_flag=True, help="Settle every wait of this kind.")
_only_option = click.option(
    "--only",
    metavar="ROWS",
    callback=_row_numbers,
    help="Decide only these rows, such as 1,4-9. The others go on waiting.",
)
_reason_option = click.option("--reason", default="", help="Why, for the audit.")


def _command(*options: Callable[[Any], Any]) -> Callable[[Any], click.Command]:
    def build(function: Any) -> click.Command:
        function = asynchronous(function)
        for option in reversed([run_argument, *options, out_option, json_option, wait_option]):
            function = option(function)
        return click.command()(function)

    return build


@_command(yes_option)
async def resume(run_id: str, wait: bool, **wanted: Any) -> int:
    """Carry on an interrupted run."""
    async with connected_quietly() as runs:
        from chainstay.cli import continue_run

        return await continue_run.resume(runs, await runs.get(run_id).view(), OutputOptions(**wanted), wait=wait)


@_command(
    click.option("--unknown", is_flag=True, help="Resend writes whose outcome is unknown. It can duplicate them."),
    click.option("--skip-unknown", is_flag=True, help="Go on without the writes whose outcome is unknown."),
    click.option("--reload", is_flag=True, help="Carry on with the flow's file as it is now."),
    click.option(
        "--from", "from_step", metavar="STEP", help="Redo this step and what follows, except finished writes."
    ),
    click.option("--dry-run", is_flag=True, help="Say what would be kept and redone, and stop there."),
    flows_option,
    yes_option,
)
async def retry(
    run_id: str,
    unknown: bool,
    skip_unknown: bool,
    reload: bool,
    from_step: str | None,
    dry_run: bool,
    flows: Path | None,
    wait: bool,
    **wanted: Any,
) -> int:
    """Redo only what failed in a run that has ended."""
    if unknown and skip_unknown:
        raise click.UsageError("Give --unknown or --skip-unknown, not both.")
    async with connected_quietly(load_settings(flows=flows)) as runs:
        from chainstay.cli import continue_run

        doubts = "resend" if unknown else "skip" if skip_unknown else "keep"
        how = {"unknown": doubts, "reload": reload, "from_step": from_step}
        return await continue_run.retry(
            runs, await runs.get(run_id).view(), how, OutputOptions(**wanted), wait=wait, dry_run=dry_run
        )


@_command()
async def cancel(run_id: str, wait: bool, **wanted: Any) -> int:
    """Stop a run, and its calls in flight."""
    async with connected_quietly() as runs:
        from chainstay.cli import continue_run

        return await continue_run.cancel(runs, await runs.get(run_id).view(), OutputOptions(**wanted), wait=wait)


@_command(
    _request_option,
    _all_option,
    _only_option,
    click.option("--set", "cells", metavar="COLUMN=VALUE", multiple=True, help="Correct a cell of the --only row."),
    _reason_option,
    yes_option,
)
async def approve(cells: tuple[str, ...], **options: Any) -> int:
    """Approve what a run waits for."""
    if not cells:
        return await _settle("approve", **options)
    only = options["only"] or []
    if len(only) != 1 or only[0][0] != only[0][1] or not all("=" in cell for cell in cells):
        raise click.UsageError("--set takes COLUMN=VALUE, and needs --only with one row's number.")
    row = {"action": "approve", "reason": options["reason"], "cells": dict(cell.split("=", 1) for cell in cells)}
    return await _settle("approve", rows={only[0][0]: row}, **options)


@_command(_request_option, _all_option, _only_option, _reason_option)
async def deny(**options: Any) -> int:
    """Refuse what a run waits for."""
    return await _settle("deny", **options)


@_command(
    click.option("--value", required=True, metavar="JSON", help="The answer as JSON, or @FILE."),
    _request_option,
    _all_option,
    _reason_option,
    yes_option,
)
async def answer(value: str, **options: Any) -> int:
    """Answer a server's question."""
    return await _settle("answer", value=read_json(value, "--value"), **options)


@_command(
    click.option("--retry", is_flag=True, help="Send it again. That can duplicate a write that did happen."),
    click.option("--skip", is_flag=True, help="Go on without it."),
    click.option("--fail", is_flag=True, help="Count it as failed."),
    click.option("--request", metavar="ID", help="The wait to settle.  [default: all]"),
    _only_option,
    _reason_option,
    yes_option,
)
async def resolve(**options: Any) -> int:
    """Settle the writes whose outcome is unknown."""
    actions = [action for action in ("retry", "skip", "fail") if options.pop(action)]
    if len(actions) != 1:
        raise click.UsageError("Give one of --retry, --skip and --fail.")
    return await _settle(actions[0], every=True, **options)


async def _settle(
    action: Any,
    *,
    run_id: str,
    request: str | None,
    every: bool,
    reason: str,
    wait: bool,
    out: Path | None,
    as_json: bool,
    yes: bool = False,
    value: Any = None,
    only: list[tuple[int, int]] | None = None,
    rows: dict[int, Any] | None = None,
) -> int:
    async with connected_quietly() as runs:
        from chainstay.cli import continue_run
        from chainstay.protocol.decisions import Decision

        decision = Decision(
            action=action, id=request, reason=reason, by=user(), value=value, only=only, rows=rows or {}
        )
        view = await runs.get(run_id).view()
        return await continue_run.settle(runs, view, decision, OutputOptions(out, as_json, yes), every=every, wait=wait)
