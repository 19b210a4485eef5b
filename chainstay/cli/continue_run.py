"""Carries on a run that exists: with a worker here if `chainstay run` began it, and else on the deployed ones."""

import asyncio
from itertools import combinations
from typing import Any

from chainstay.cli.common import counted, say
from chainstay.cli.follow_run import Follower, approvals, leave_to_workers
from chainstay.cli.options import OutputOptions, approver, user
from chainstay.cli.output.results import print_json
from chainstay.cli.output.wording import DUPLICATES, command, describe_retry
from chainstay.errors import ChainstayError
from chainstay.protocol import decisions
from chainstay.protocol.decisions import ACTIONS, Decision
from chainstay.protocol.record import Wait
from chainstay.runs.control import Runs
from chainstay.runs.handle import View
from chainstay.runs.hosts import find_host, is_hosted

_DONE = {
    "approve": "Approved",
    "deny": "Denied",
    "answer": "Answered",
    "retry": "Sending again",
    "skip": "Skipped",
    "fail": "Failed",
    "login": "Trying again",
}


async def resume(runs: Runs, view: View, wanted: OutputOptions, *, wait: bool) -> int:
    if view.ended:
        return await Follower(runs, view.record.id, wanted).conclude(view)
    waits = view.record.waiting
    chosen = [Decision(action="login", id=each.id, by=user()) for each in waits if each.kind == "login"]
    chosen += approvals(waits, wanted)
    if not (chosen or wait or is_hosted(view)):
        say(f"{view.record.id} is {view.record.status} on the deployed workers. --wait follows it.")
    return await _carry_on(runs, view, chosen, wanted, wait=wait)


async def settle(runs: Runs, view: View, decision: Decision, wanted: OutputOptions, *, every: bool, wait: bool) -> int:
    """Gives a decision to the oldest wait that it fits, or to `every` one."""
    record = view.record
    if view.ended:
        message = f"There is nothing to {decision.action}, so nothing changed: {record.id} is already {record.status}."
        raise ChainstayError("invalid_input", message)
    if not record.waiting and is_hosted(view):
        message = f"{record.id} waits for nothing, so nothing changed. If it was interrupted: "
        raise ChainstayError("invalid_input", message + command("resume", record.id))
    chosen = [decisions.match(decision, [wait])[1] for wait in _chosen_waits(decision, record.waiting, every=every)]
    for each in chosen:
        decisions.with_checked_answer(*decisions.match(each, record.waiting))
    if decision.action == "retry":
        say(f"Sending again {DUPLICATES}.")
    return await _carry_on(runs, view, chosen, wanted, wait=wait)


def _chosen_waits(decision: Decision, waits: list[Wait], *, every: bool) -> list[Wait]:
    oldest = decisions.match(decision.model_copy(update={"only": None, "rows": {}}), waits)[0]
    fitting = [each for each in waits if decision.action in ACTIONS[each.kind] and decision.id in (None, each.id)]
    if decision.only is None:
        return fitting if every else [oldest]
    # Past a thousand stretches a wait does not list its rows, and so cannot be checked here.
    unlisted = [each for each in fitting if not each.rows and each.count > 1]
    named = [each for each in fitting if decisions.overlap(decision.only, each.rows)] + unlisted
    listed = sorted(stretch for each in fitting for stretch in each.rows)
    if not named and not listed:
        raise ChainstayError("invalid_input", "What the run waits for is not about a table's rows, so nothing changed.")
    if not named or (not unlisted and any(not decisions.overlap([stretch], listed) for stretch in decision.only)):
        message = (
            f"--only names rows that do not wait, so nothing changed. These do: {decisions.describe_rows(listed)}."
        )
        raise ChainstayError("invalid_input", message)
    if any(
        decisions.overlap(first.rows, second.rows)
        for first, second in combinations(named, 2)
        if first.step != second.step
    ):
        ids = ", ".join(each.id for each in named)
        raise ChainstayError("invalid_input", f"Several steps wait on those rows, so name one with --request: {ids}.")
    return named


async def cancel(runs: Runs, view: View, wanted: OutputOptions, *, wait: bool) -> int:
    if view.ended:
        raise ChainstayError("invalid_input", f"{view.record.id} is already {view.record.status}, so nothing changed.")
    await runs.get(view.record.id).cancel()
    say(f"Cancelling {view.record.id}.")
    return await _carry_on(runs, view, [], wanted, wait=wait)


async def retry(
    runs: Runs, view: View, how: dict[str, Any], wanted: OutputOptions, *, wait: bool, dry_run: bool
) -> int:
    """`how` has the keywords of `Runs.retry`."""
    record, unknown = view.record, how["unknown"]
    runs, host = await find_host(runs, view) if is_hosted(view) else (runs, None)
    plan = await runs.plan_retry(record.id, approved_by=approver(wanted.yes), **how)
    if plan.file_changed:
        reload = command("retry", record.id, "--reload")
        say(f"The flow's file has changed. This retry goes by the recorded flow; to take the edit: {reload}")
    if dry_run or how["reload"] or how["from_step"]:
        say("\n".join(describe_retry(plan.kept, plan.redone, plan.removed)))
    if dry_run:
        if wanted.as_json:
            print_json({"kept": plan.kept, "redone": plan.redone, "removed": plan.removed})
        say("That was a dry run, so nothing changed.")
        return 0
    await runs.retry(record.id, plan)
    say(f"Retrying {record.id}.")
    doubts = record.doubts()
    if unknown == "resend":
        say(f"--unknown sends again what has an unknown outcome, which {DUPLICATES}.")
    elif doubts and unknown == "keep":
        say(
            f"Not sent again: {counted(doubts, 'write')} with an unknown outcome. --skip-unknown goes on without; "
            f"--unknown sends again, which {DUPLICATES}."
        )
    if host:
        return await Follower(runs, record.id, wanted).follow(host=host)
    return await leave_to_workers(runs, record.id, wanted, wait=wait)


async def _carry_on(runs: Runs, view: View, chosen: list[Decision], wanted: OutputOptions, *, wait: bool) -> int:
    run_id = view.record.id
    if not is_hosted(view):
        for decision in chosen:
            _confirm(decision, await runs.get(run_id).decide(decision))
        return await leave_to_workers(runs, run_id, wanted, wait=wait)
    runs, host = await find_host(runs, view)
    follower = Follower(runs, run_id, wanted)

    async def decide() -> None:
        # A deadline that passed while the run had no worker comes before the decision.
        while chosen and view.behind and (await runs.get(run_id).view()).behind:
            await asyncio.sleep(0.02)
        for decision in chosen:
            try:
                _confirm(decision, await follower.decide(decision))
            except ChainstayError as error:
                say(error.message)

    return await follower.follow(host=host, first=decide)


def _confirm(decision: Decision, wait: Wait) -> None:
    calls = f", {counted(wait.count, 'call')}" if wait.count > 1 else ""
    if decision.only:
        calls = f", rows {decisions.describe_rows(decisions.overlap(decision.only, wait.rows) or decision.only)}"
    say(f"{_DONE[decision.action]}: {wait.step}{calls}.")
