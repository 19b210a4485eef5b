"""What a run waits for from people, and what they decide."""

import asyncio
from typing import Any

from temporalio import workflow
from temporalio.exceptions import FailureError

from chainstay.protocol import decisions, names
from chainstay.protocol.decisions import Decision
from chainstay.protocol.record import Failure, Wait
from chainstay.protocol.state import Notice, Pending
from chainstay.workflows.children import run_child
from chainstay.workflows.outages import failure_of
from chainstay.workflows.run_state import RunState, StoppedError

_LOGIN_TRY_SECONDS = 86_400.0
"""A worker that sees a new login wakes the run. In case that misses it, the call is tried again this often."""


class Decisions:
    """Puts a run's waits to people, its sub-flows' too, and passes on what they decide."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._pending = run.state.pending
        self._asking: dict[str, int | None] = {}
        """The waits that are shown, each with the row whose job it is in."""
        self._announcements: list[asyncio.Task[None]] = []

    def waiting(self) -> list[Wait]:
        if self._run.failure:
            return []
        shown = ((name, each) for name, each in self._pending.items() if name in self._asking and each.decision is None)
        own = [_in_row(each.wait, self._asking[name]) for name, each in shown]
        return own + [_in_row(wait, child.row) for child in self._run.state.children.values() for wait in child.waits]

    async def ask(self, waits: list[Wait], at_most: float | None, row: int | None) -> dict[str, Decision]:
        """Returns once any of the waits is decided. Those that are not keep their deadlines for the next time."""
        run = self._run
        if run.state.run.options.quiet:  # Nobody would hear of it, and it would keep its parent from ending.
            message = f"A `notify` flow cannot wait for a person. {waits[0].message}"
            run.stop(Failure(code="blocked", message=message, step=waits[0].step))
            raise StoppedError
        own = [self._put(wait) for wait in waits]
        self._asking |= dict.fromkeys((wait.id for wait in waits), row)
        unheard = (each for each in own if each.wait.notify and not each.announced)
        self._announcements += [asyncio.create_task(self._announce(each)) for each in unheard]
        limits = [limit for limit in (at_most, *map(_time_left, own)) if limit is not None]
        for_login, woken = any(wait.kind == "login" for wait in waits), run.unpauses
        try:
            await run.until(
                lambda: any(each.decision for each in own) or (for_login and run.unpauses != woken),
                max(min(limits), 0.001) if limits else None,
            )
        finally:
            for wait in waits:
                self._asking.pop(wait.id, None)
        for each in own:
            if not each.decision and _is_overdue(each):
                each.decision = Decision(action="deny", id=each.wait.id, by="the deadline")
        decided = [each for each in own if each.decision]
        for each in decided:
            notice = Notice(run=run.state.run, wait=each.wait, decision=each.decision, at=workflow.time())
            each.decision = (
                await run.local(names.RECORD_DECISION, notice, Notice, f"{each.wait.step}: decided")
            ).decision
        for each in decided:
            if each.decision:
                del self._pending[each.wait.id]
                if each.decision.only:  # The rows that are left keep its deadline.
                    run.state.timers[f"waited/{each.wait.id}"] = each.since
        return {each.wait.id: each.decision for each in decided if each.decision}

    def check(self, written: Any) -> tuple[Wait, Decision]:
        # One between two batches is still open, although it is not shown.
        unshown = (each.wait for each in self._pending.values() if each.decision is None)
        named = isinstance(written, dict) and written.get("id")
        # A worker that was down hears of a late decision before it hears of the deadline.
        overdue = {name for name, each in self._pending.items() if _is_overdue(each)}
        waits = {wait.id: wait for wait in self.waiting()}
        waits |= {wait.id: wait for wait in (unshown if named else ()) if wait.id not in waits}
        return decisions.match(written, [wait for wait in waits.values() if wait.id not in overdue])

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
        if self._run.running_children.get(child.run):
            try:
                await workflow.get_external_workflow_handle(child.run).signal("decide", _for(theirs, decision))
            except FailureError:
                workflow.logger.info("The sub-flow ended before the decision reached it.")
        else:
            child.decisions.append(_for(theirs, decision))
        return wait

    def _put(self, wait: Wait) -> Pending:
        wait.run = self._run.state.run.id
        if wait.id not in self._pending:
            since = self._run.state.timers.pop(f"waited/{wait.follows}", workflow.time())
            self._pending[wait.id] = Pending(wait=wait, since=since, announced=wait.follows is not None)
        self._pending[wait.id].wait = wait
        return self._pending[wait.id]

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
    return decision if wait.rows or wait.count > 1 else decision.model_copy(update={"only": None})


def _is_overdue(pending: Pending) -> bool:
    return pending.wait.deadline is not None and workflow.time() >= pending.since + pending.wait.deadline


def _time_left(pending: Pending) -> float | None:
    waited = workflow.time() - pending.since
    if pending.wait.kind == "login":
        return _LOGIN_TRY_SECONDS
    return None if pending.wait.deadline is None else pending.wait.deadline - waited
