"""The commands that carry a run on. `continue_run.py` does the work, and is imported once Temporal is starting."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from chainstay.cli.common import asynchronous, connected_quietly, json_option
from chainstay.cli.inputs import read_json
from chainstay.cli.options import OutputOptions, out_option, run_argument, user, wait_option, yes_option

_request_option = click.option("--request", metavar="ID", help="The wait to settle.  [default: the oldest]")
_all_option = click.option("--all", "every", is_flag=True, help="Settle every wait of this kind.")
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
    yes_option,
)
async def retry(run_id: str, unknown: bool, skip_unknown: bool, wait: bool, **wanted: Any) -> int:
    """Redo only what failed in a run that has ended."""
    if unknown and skip_unknown:
        raise click.UsageError("Give --unknown or --skip-unknown, not both.")
    async with connected_quietly() as runs:
        from chainstay.cli import continue_run

        how = "resend" if unknown else "skip" if skip_unknown else "keep"
        return await continue_run.retry(runs, await runs.get(run_id).view(), how, OutputOptions(**wanted), wait=wait)


@_command()
async def cancel(run_id: str, wait: bool, **wanted: Any) -> int:
    """Stop a run, and its calls in flight."""
    async with connected_quietly() as runs:
        from chainstay.cli import continue_run

        return await continue_run.cancel(runs, await runs.get(run_id).view(), OutputOptions(**wanted), wait=wait)


@_command(_request_option, _all_option, _reason_option, yes_option)
async def approve(**options: Any) -> int:
    """Approve what a run waits for."""
    return await _settle("approve", **options)


@_command(_request_option, _all_option, _reason_option)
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
) -> int:
    async with connected_quietly() as runs:
        from chainstay.cli import continue_run
        from chainstay.protocol.decisions import Decision

        decision = Decision(action=action, id=request, reason=reason, by=user(), value=value)
        view = await runs.get(run_id).view()
        return await continue_run.settle(runs, view, decision, OutputOptions(out, as_json, yes), every=every, wait=wait)
