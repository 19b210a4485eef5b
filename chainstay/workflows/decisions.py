"""What a run waits for from people, and what they decide."""

import asyncio
from typing import Any

from temporalio import workflow
from temporalio.exceptions import FailureError

from chainstay.protocol import decisions, messages
from chainstay.protocol.decisions import Decision
from chainstay.protocol.messages import Notice, Pending
from chainstay.protocol.record import Failure, Wait
from chainstay.workflows.children import run_child
from chainstay.workflows.run_state import RunState, StoppedError, failure_of

_LOGIN_POLL = (3.0, 60.0)


class Decisions:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self._pending = run.state.pending
        self._asking: set[str] = set()
        self._announcements: list[asyncio.Task[None]] = []

    def waiting(self) -> list[Wait]:
        own = [each.wait for name, each in self._pending.items() if name in self._asking and each.decision is None]
        return (
            [] if self._run.failure else own + [wait for child in self._run.children.values() for wait in child.waits]
        )

    async def ask(self, waits: list[Wait], at_most: float | None) -> dict[str, Decision]:
        """Returns once any of the waits is decided. Those that are not keep their deadlines for the next time."""
        if self._run.state.run.options.quiet:  # Nobody would hear of it, and it would keep its parent from ending.
            message = f"A `notify` flow cannot wait for a person. {waits[0].message}"
            self._run.stop(Failure(code="blocked", message=message, step=waits[0].step))
            raise StoppedError
        now = workflow.time()
        own = []
        for wait in waits:
            wait.run = self._run.state.run.id
            own.append(self._pending.setdefault(wait.id, Pending(wait=wait, since=now)))
        self._asking.update(wait.id for wait in waits)
        unheard = (each for each in own if each.wait.notify and not each.announced)
        self._announcements += [asyncio.create_task(self._announce(each)) for each in unheard]
        limits = [limit for limit in (at_most, *map(_time_left, own)) if limit is not None]
        try:
            await self._run.until(
                lambda: any(each.decision for each in own), max(min(limits), 0.001) if limits else None
            )
        finally:
            self._asking.difference_update(wait.id for wait in waits)
        for each in own:
            if not each.decision and _is_overdue(each):
                each.decision = Decision(action="deny", id=each.wait.id, by="the deadline")
        decided = [each for each in own if each.decision]
        for each in decided:
            notice = Notice(run=self._run.state.run, wait=each.wait, decision=each.decision, at=workflow.time())
            await self._run.local(messages.LOG_DECISION, notice, type(None))
        return {each.wait.id: decision for each in decided if (decision := self._pending.pop(each.wait.id).decision)}

    def check(self, written: Any) -> tuple[Wait, Decision]:
        # One between two batches is still open, although it is not shown.
        unshown = (each.wait for each in self._pending.values() if each.decision is None)
        named = isinstance(written, dict) and written.get("id")
        # A worker that was down hears of a late decision before it hears of the deadline.
        overdue = {name for name, each in self._pending.items() if _is_overdue(each)}
        waits = [*self.waiting(), *(unshown if named else ())]
        return decisions.match(written, {wait.id: wait for wait in waits if wait.id not in overdue}.values())

    async def decide(self, written: Any) -> Wait:
        wait, decision = self.check(written)
        if wait.id in self._pending:
            self._pending[wait.id].decision = decision
            return wait
        for child in list(self._run.children.values()):
            if wait in child.waits:
                child.waits.remove(wait)
                child.idle = False
                try:
                    await workflow.get_external_workflow_handle(child.run).signal("decide", decision)
                except FailureError:
                    workflow.logger.info("The sub-flow ended before the decision reached it.")
        return wait

    async def announced(self) -> None:
        await asyncio.gather(*self._announcements, return_exceptions=True)

    async def _announce(self, pending: Pending) -> None:
        """A notification that fails is noted, and the wait stands."""
        run, wait = self._run, pending.wait
        await run.checkpoint()
        pending.announced = True
        try:
            child = await run.local(messages.NOTIFY, Notice(run=run.state.run, wait=wait), dict)
            outcome = await run_child(run, wait.notify or "", child["id"], child["launch"], "notify", stoppable=False)
            failure = outcome.error
        except FailureError as error:
            failure = failure_of(error)
        if failure:
            run.note(wait.step, f"The flow {wait.notify} could not tell anyone of the wait: {failure.message}")


def _is_overdue(pending: Pending) -> bool:
    return pending.wait.deadline is not None and workflow.time() >= pending.since + pending.wait.deadline


def _time_left(pending: Pending) -> float | None:
    waited = workflow.time() - pending.since
    if pending.wait.kind == "login":  # Logging in happens elsewhere, so the call is tried again, ever less often.
        return min(max(waited / 10, _LOGIN_POLL[0]), _LOGIN_POLL[1])
    return None if pending.wait.deadline is None else pending.wait.deadline - waited
