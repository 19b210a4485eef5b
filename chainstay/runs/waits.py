"""A wait as a person works through it: its calls, what has been decided, and the wait that its other rows go on in."""

import math
from dataclasses import dataclass, field, replace

from chainstay.connections.policy import HOW_TO_STOP_ASKING
from chainstay.engine.waits import describe_call
from chainstay.json_values import digest
from chainstay.protocol.decisions import overlap
from chainstay.protocol.messages import Run
from chainstay.protocol.record import Wait
from chainstay.protocol.state import Notice
from chainstay.runs.control import Runs
from chainstay.runs.handle import View
from chainstay.runs.rows import RowFilter, RowPage, StepRows
from chainstay.runs.steps import calls_by_generation, latest_calls
from chainstay.storage.blobs import Blobs


@dataclass
class Standing:
    """Where a wait stands. A decision on some of its rows leaves the others in a new wait, which counts as the same."""

    view: View
    """The view of the outermost run, which takes the decision."""
    waiter: Run | None
    """The run or sub-flow that waits."""
    open: Wait | None = None
    decided: list[Notice] = field(default_factory=list)
    in_progress: bool = False
    """The run has yet to act on a decision, or to ask about the rows that are left."""


@dataclass
class Awaited:
    """The first of the events that a step is waiting for."""

    step: str
    event: str
    count: int
    deadline: float | None


async def find_standing(runs: Runs, run_id: str, inside: str, wait_id: str) -> Standing:
    """`inside` names the sub-flow that waits, if it is not the run itself."""
    view = await runs.get(run_id).view()
    waiter = (await runs.get(inside).view()).run if inside else view.run
    standing, blobs = Standing(view, waiter), runs.runtime.blobs
    waits = [wait for wait in view.record.waiting if wait.run == (inside or run_id)]
    notices: list[Notice] | None = None
    current: str | None = wait_id
    while current and waiter:
        standing.open = next((wait for wait in waits if wait.id == current), None)
        notice = None if standing.open else await _notice(blobs, waiter, current)
        if notice is None:
            break
        standing.decided.append(notice)
        if rows_decided(notice) >= notice.wait.count and notice.wait.kind != "login":
            return standing
        notices = await decisions_of(blobs, waiter) if notices is None else notices
        known = (*waits, *(each.wait for each in notices))
        current = next((wait.id for wait in known if wait.follows == current), None)
    standing.in_progress = not (standing.open or view.ended or view.needs_a_person)
    return standing


def rows_decided(notice: Notice) -> int:
    decision, wait = notice.decision, notice.wait
    if decision is None or decision.only is None:
        return wait.count
    stretches = overlap(decision.only, wait.rows) if wait.rows else decision.only
    apart = [row for row in decision.rows if not any(first <= row <= last for first, last in stretches)]
    return len(apart) + sum(last - first + 1 for first, last in stretches)


async def decisions_of(blobs: Blobs, run: Run, limit: int | None = None) -> list[Notice]:
    """In order of time. With `limit`, only the latest."""
    written = sorted([(at, key) async for key, _, at in blobs.walk(f"{run.journal}/decisions")])
    keys = [key for _, key in written[-(limit or 0) :]]
    return sorted(await blobs.load_all(keys, Notice.model_validate_json), key=lambda notice: notice.at)


def is_over_rows(wait: Wait) -> bool:
    """Whether it is about rows of a table that can be decided one by one. Each row's question is a wait of its own."""
    return wait.kind in ("approval", "outcome_unknown") and (
        wait.count > 1 or any("row" in each for each in wait.calls)
    )


async def waiting_rows(
    runs: Runs, waiter: Run, wait: Wait, first: int, limit: int, patience: float = math.inf
) -> RowPage:
    """The rows of a wait, from row `first` on. Each one's entry has the exact call."""
    wanted, page = RowFilter(wait=wait.id, among=wait.rows), RowPage([], None)
    name = wait.step
    if inner := wait.table:
        waiter, name = waiter.model_copy(update=inner.model_dump(exclude={"unit", "step"})), inner.step
    async for calls in calls_by_generation(runs.runtime, waiter, name, inner.unit if inner else None):
        if calls.source is not None:
            page = await StepRows(runs.runtime.blobs, calls, ended=False).page(wanted, first, limit, patience)
        if page.rows or page.following or calls.generation < waiter.generation:
            break
    found = [
        replace(row, entry=entry)
        for row in page.rows
        for entry in (row.entry, *row.inner)
        if entry and entry.get("wait") == wait.id
    ]
    return RowPage(found, page.following)


async def awaited_events(runs: Runs, view: View, patience: float = math.inf) -> list[Awaited]:
    """One for each step that is waiting for events."""
    found = []
    for name, step in view.record.steps.items():
        if view.run and step.status == "running" and step.progress and "event" in step.progress:
            calls = await latest_calls(runs.runtime, view.run, name, step)
            entry = calls.entry if calls else None
            if calls and calls.source is not None:
                rows = StepRows(runs.runtime.blobs, calls, ended=False)
                first = (await rows.page(RowFilter("waiting"), 1, 1, patience)).rows
                entry = first[0].entry if first else None
            deadline = entry.get("deadline") if entry else None
            found.append(Awaited(name, step.progress["event"], step.progress["listening"], deadline))
    return found


def question_of(wait: Wait) -> str:
    """Its message without the calls that a terminal is shown after it."""
    if is_over_rows(wait):
        return for_a_reviewer(wait.message.partition("\n")[0])
    message = wait.message
    for call in wait.calls:
        message = message.removesuffix(f"\n  {describe_call(call)}")
    return for_a_reviewer(message.removesuffix("\n1 row:"))


def for_a_reviewer(request: str) -> str:
    """Without the advice to the flow's author."""
    return request.replace(HOW_TO_STOP_ASKING, "")


async def _notice(blobs: Blobs, run: Run, wait_id: str) -> Notice | None:
    return await blobs.load_if_there(f"{run.journal}/decisions/{digest(wait_id.encode())}", Notice.model_validate_json)
