"""What a run waits for from people, and what they decide."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from temporalio import workflow
from temporalio.exceptions import FailureError

from chainstay.protocol import decisions, names
from chainstay.protocol.decisions import Decision
from chainstay.protocol.record import Failure, Wait
from chainstay.protocol.state import Child, Notice, Pending
from chainstay.walk.flow_run import StoppedError
from chainstay.walk.units import Unit
from chainstay.workflows.children import run_child
from chainstay.workflows.outages import failure_of
from chainstay.workflows.run_state import RunState

_LOGIN_TRY_SECONDS = 86_400.0
"""A worker that sees a new login wakes the run. In case that misses it, the call is tried again this often."""


class Decisions:
    """Puts a run's waits to people, its sub-flows' too, and passes on what they decide."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._pending = run.state.pending
        self._announcements: list[asyncio.Task[None]] = []

    def waiting(self) -> list[Wait]:
        """A wait is shown until it is decided, also while a batch runs: a decision on a hidden one would be lost."""
        if self._run.failure:
            return []
        own = [_in_row(each.wait, each.row) for each in self._pending.values() if each.shown and not each.decision]
        return own + [_in_row(wait, child.row) for child in self._run.state.children.values() for wait in child.waits]

    async def ask(
        self, unit: Unit, waits: list[Wait], at_most: float | None, events: int | None
    ) -> dict[str, Decision]:
        """Returns once any of the waits is decided, or more than so many `events` have come for the unit's other rows.

        The waits that are not decided keep their deadlines for the next time.
        """
        run = self._run
        if run.state.run.options.quiet:  # Nobody would hear of it, and it would keep its parent from ending.
            message = f"A `notify` flow cannot wait for a person. {waits[0].message}"
            run.stop(Failure(code="blocked", message=message, step=waits[0].step))
            raise StoppedError
        own = [self._put(unit, wait) for wait in waits]
        for_login, woken = any(wait.kind == "login" for wait in waits), run.unpauses
        if not for_login:  # A batch that needs a login ends before it has seen every row.
            self.withdraw(unit, but=waits)
        unheard = (each for each in own if each.wait.notify and not each.announced)
        self._announcements += [asyncio.create_task(self._announce(each)) for each in unheard]
        limits = [limit for limit in (at_most, *map(_time_left, own)) if limit is not None]

        def is_woken() -> bool:
            has_event = events not in (None, run.events_come) and not run.events_unstored
            return has_event or (for_login and run.unpauses != woken)

        await run.until(
            lambda: any(each.decision for each in own) or is_woken(),
            max(min(limits), 0.001) if limits else None,
        )
        for each in own:
            each.shown = not for_login  # The next batch finds out whether the login is still needed.
            if not each.decision and _is_overdue(each):
                each.decision = Decision(action="deny", id=each.wait.id, by=decisions.DEADLINE)
        decided = [each for each in own if each.decision]
        for each in decided:
            notice = Notice(run=run.state.run, wait=each.wait, decision=each.decision, at=workflow.time())
            each.decision = (
                await run.local(names.RECORD_DECISION, notice, Notice, f"{each.wait.step}: decided")
            ).decision
        for each in decided:
            if each.decision:
                del self._pending[each.wait.id]
                if each.decision.only is not None:  # The rows that are left keep its deadline.
                    run.state.timers[f"waited/{each.wait.id}"] = each.since
        return {each.wait.id: each.decision for each in decided if each.decision}

    def withdraw(self, unit: Unit, *, but: Sequence[Wait] = ()) -> None:
        """Drops the unit's waits that have settled by themselves, as a doubt does when its answer comes late."""
        kept = {wait.id for wait in but}
        for name in [name for name, each in self._pending.items() if each.unit == unit.key and name not in kept]:
            del self._pending[name]

    def hear_from(self, news: Child) -> None:
        """A sub-flow's news may have crossed a decision that is on its way there."""
        if child := self._run.state.children.get(news.run):
            heard = {decision.id for decision in news.decisions}
            child.decisions = [decision for decision in child.decisions if decision.id not in heard]
            unheard = {decision.id for decision in child.decisions}
            child.waits = [wait for wait in news.waits if wait.id not in unheard]
            child.idle = news.idle and not unheard
            child.usage = news.usage or child.usage

    def check(self, written: Any) -> tuple[Wait, Decision]:
        # A worker that was down hears of a late decision before it hears of the deadline.
        overdue = {name for name, each in self._pending.items() if _is_overdue(each)}
        return decisions.match(written, [wait for wait in self.waiting() if wait.id not in overdue])

    async def decide(self, written: Any) -> Wait:
        wait, decision = self.check(written)
        if pending := self._pending.get(wait.id):
            pending.decision = _for(pending.wait, decision)
            return wait
        child, theirs = next(
            (child, each) for child in self._run.state.children.values() for each in child.waits if each.id == wait.id
        )
        child.waits.remove(theirs)
        child.idle = False
        child.decisions.append(_for(theirs, decision))
        if self._run.running_children.get(child.run):
            with suppress(FailureError):  # If it has suspended itself, it is told when it is started again.
                await workflow.get_external_workflow_handle(child.run).signal("decide", child.decisions[-1])
        return wait

    def _put(self, unit: Unit, wait: Wait) -> Pending:
        wait.run = self._run.state.run.id
        if wait.id not in self._pending:
            since = self._run.state.timers.pop(f"waited/{wait.follows}", workflow.time())
            self._pending[wait.id] = Pending(wait=wait, since=since, announced=wait.follows is not None)
        pending = self._pending[wait.id]
        pending.wait, pending.unit, pending.row, pending.shown = wait, unit.key, unit.row, True
        return pending

    async def announced(self) -> None:
        await asyncio.gather(*self._announcements, return_exceptions=True)

    async def _announce(self, pending: Pending) -> None:
        """A notification that fails is noted, and the wait stands."""
        run, wait = self._run, pending.wait
        await run.checkpoint()
        pending.announced = True
        try:
            child = await run.local(names.NOTIFY, Notice(run=run.state.run, wait=wait), dict)
            outcome = await run_child(run, wait.notify or "", child["id"], child["launch"], f"{wait.step}: notify")
            failure = outcome.error
        except FailureError as error:
            failure = failure_of(error)
        if failure:
            run.note(wait.step, f"The flow {wait.notify} could not tell anyone of the wait: {failure.message}")


def _in_row(wait: Wait, row: int | None) -> Wait:
    """A wait inside one row's sub-flow or agent goes by that row's number."""
    return wait if wait.rows or wait.count > 1 or row is None else wait.model_copy(update={"rows": [(row, row)]})


def _for(wait: Wait, decision: Decision) -> Decision:
    """The number that `_in_row` gave it means nothing to the call that waits."""
    if wait.rows or wait.count > 1:
        return decision
    own = [row.model_dump(include={"action", "reason"}) for row in decision.rows.values()]
    return decision.model_copy(update={"only": None, "rows": {}, **(own[0] if own else {})})


def _is_overdue(pending: Pending) -> bool:
    return pending.wait.deadline is not None and workflow.time() >= pending.since + pending.wait.deadline


def _time_left(pending: Pending) -> float | None:
    waited = workflow.time() - pending.since
    if pending.wait.kind == "login":
        return _LOGIN_TRY_SECONDS
    return None if pending.wait.deadline is None else pending.wait.deadline - waited
