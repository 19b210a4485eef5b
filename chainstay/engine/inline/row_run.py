"""One row's job under way. It is to the graph walk what the workflow and its step driver are to a run."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from chainstay.engine import queries, waits
from chainstay.engine.batch_context import HEAVY
from chainstay.engine.batch_pass import BatchPass, outcome_of
from chainstay.engine.inline.steps import InnerStep, InnerSteps
from chainstay.engine.inner_entries import InnerEntries
from chainstay.engine.table_row import Parked, TableRow
from chainstay.engine.write_ledger import Written, written
from chainstay.protocol.batch import Batch, BatchResult, Job, JournalMark, Outcome
from chainstay.protocol.interrupts import BatchInterruptError, BatchOverError, NeedsLoginError
from chainstay.protocol.messages import Value
from chainstay.protocol.record import Failure, InnerTable
from chainstay.protocol.state import Query, State
from chainstay.storage.entries import SETTLED, Entry
from chainstay.walk.flow_run import FlowRun, ParkedError, StoppedError
from chainstay.walk.graph_walk import GraphWalk
from chainstay.walk.units import Unit

T = TypeVar("T")
_TICK_SECONDS = 0.05
_WAS_ONE_CALL = "This step had no `for_each` when it wrote, so it might now repeat that write. Put it back as it was."


class RowRun(FlowRun):
    """Finds each call's outcome in its entry, or else takes the call through its step's pipeline."""

    def __init__(
        self, job: Job, state: State, steps: InnerSteps, entries: InnerEntries, path: str, scope: dict[str, Any]
    ) -> None:
        super().__init__(state)
        self.run = self
        self.job = job
        self.walk: GraphWalk | None = None
        self.parked = Parked()
        self.interrupt: Exception | None = None
        """What has ended the whole batch, such as a pause or an outage."""
        self.steps = steps
        self.entries = entries
        self.path = path
        self._scope = scope
        self.top = steps.outer.top
        self._resting = 0

    def now(self) -> float:
        return self.top.now()

    async def checkpoint(self) -> None:
        if self.failure:
            raise StoppedError
        if self.interrupt:
            raise ParkedError

    def fault(self, error: Exception, step: str) -> None:
        self.interrupt = self.interrupt or error

    def note(self, step: str, text: str) -> None:
        self.top.notes[text] = None

    async def sleep(self, key: str, seconds: float) -> None:
        if seconds <= 0 or self.state.run.options.dry_run:
            return
        entries, name = self.entries, f"{self.path}/{key}#timer"
        if name not in entries.own:
            # A retry polls again, and so waits between the rounds again. It does not repeat a step's delay.
            known = entries.latest(name) if key.endswith(("/before", "/after")) else None
            entries.keep(name, due=known["due"] if known else self.now() + seconds)
        await self._rest(entries.own[name]["due"])

    async def local(self, name: str, message: Query, result: type[T], summary: str | None = None) -> T:
        shared = self.steps.of(Unit(next(each for each in self.steps.plan if each.id == message.step), "")).shared
        scope = await self.scope(message.scope)
        return await queries.BY_NAME[name](shared.runtime, message, scope, shared.compute)  # type: ignore[no-any-return]

    async def scope(self, stored: dict[str, Value]) -> dict[str, Any]:
        """What templates see: the row's own scope, with these values of its steps."""
        scope = {**self._scope, "steps": dict(self._scope["steps"])}
        await self.top.values.unpack_into(scope, stored)
        if any(value.is_large for value in stored.values()):
            scope[HEAVY] = True
        return scope

    async def settle(self, unit: Unit) -> Outcome:
        known = self.state.units.get(unit.key)
        if known and known.outcome:
            return known.outcome
        outcome = await (self._settle_table(unit) if unit.is_table else self._settle_call(unit))
        if (failure := outcome.error) and not (unit.part or unit.in_round or failure.step):
            failure.step = unit.step.id
            failure.message = f"{self.steps.recorded.flow.place(unit.step.id)}: {failure.message}"
        return outcome

    async def _settle_call(self, unit: Unit) -> Outcome:
        step, entries = self.steps.of(unit), self.entries
        entry = await self._entry(step, f"{self.path}/{unit.key}")
        while entry["state"] not in SETTLED:
            await self._may_go_on()
            row = TableRow(entries.page, entry, scope=await self.scope(unit.scope), inside=entries)
            if not self.top.cancels_tasks or entry["state"] == "job":
                await self._cancellable(step.pipeline.advance(row))
            if "task" in entry and (self.top.cancels_tasks or self.top.heartbeat.cancelled):
                await step.pipeline.cancel_task(row)
            if entry["state"] not in SETTLED:
                await self._wait_for(row, step)
        outcome = outcome_of(entry, step.pipeline.gate.preview)
        if unit.part == "turn" and outcome.value.blob:  # The agent's loop reads it, and the last has the whole answer.
            outcome.value = Value(data=await step.shared.values.unpack(outcome.value))
        return outcome

    async def _entry(self, step: InnerStep, name: str) -> Entry:
        entries = self.entries
        if name not in entries.own:
            carried = None
            if name in entries.earlier:
                generation, old = entries.earlier[name]
                carried = await step.carrier.entry(old, entries.index, generation, in_table=False)
            entries.own[name] = entries.new(name, self.state.run.flow, step.shared.batch.step) | (carried or {})  # type: ignore[assignment]
            if carried:
                entries.record(entries.own[name])
        return entries.own[name]

    async def _wait_for(self, row: TableRow, step: InnerStep) -> None:
        """Returns only if the call is due again at once."""
        entry, parked = row.entry, self.parked
        if row.parked and "due" not in entry:
            parked.add(row.parked)
        elif entry["state"] in waits.KINDS:
            entry["ask"]["notify"] = entry["ask"].get("notify") or await step.shared.notify_flow()
            parked.entries.append(entry)
        elif entry["state"] == "listening":
            parked.add(Parked(due=entry["deadline"] or 0, event=entry["event"]))
        elif "due" in entry and not self.top.cancels_tasks:
            parked.has_task |= entry["state"] == "working"
            parked.backs_off |= not entry.get("asleep")
            return await self._rest(entry["due"])
        else:
            parked.for_key = True
        await self.checkpoint()
        raise ParkedError

    async def _settle_table(self, unit: Unit) -> Outcome:
        """Its entry only holds its outcome. A retry runs it again, and the table's own journal says what stands."""
        entries, name = self.entries, f"{self.path}/{unit.key}"
        if name not in entries.own:
            old = entries.latest(name)
            if old and (old.get("inline") or not old.get("job")) and written(old) is not Written.NO:
                return Outcome(error=Failure(code="blocked", message=_WAS_ONE_CALL), halt=True)
            wrote = entries.has_write(name)
            entries.own[name] = entries.new(name, self.state.run.flow, unit.step.id)
            entries.own[name].update({"state": "job", "job": True, "write": wrote, "table": {}})
            entries.record(entries.own[name])
        entry = entries.own[name]
        if "outcome" in entry["table"]:
            return Outcome(**entry["table"]["outcome"])
        await self._may_go_on()
        await entries.journal.commit()
        step = self.steps.table(unit, name, entries.index, JournalMark(**entry["table"].get("mark", {})))
        step.shared.scope, result = await self.scope(unit.scope), None
        work = BatchPass(step.shared, step.pipeline)
        try:
            result = await self._cancellable(work.attempt())
        finally:
            await step.shared.flush()
            self.top.inside.discard(step.shared)
        await step.shared.journal.commit()
        if result and (outcome := result.outcome):
            error = {"error": outcome.error.model_dump(include={"code", "message"})} if outcome.error else {}
            entry.update({"state": "failed" if error else "ok", "write": entry["write"] or outcome.wrote, **error})  # type: ignore[typeddict-item]
            entry.update({"table": {"outcome": outcome.model_dump(exclude_defaults=True)}, "usage": outcome.usage})
            entry["table"]["doubt"] = work.has_doubt
            entries.record(entry)
            if outcome.preview:
                waits.merge_previews(self.top.inner_preview, outcome.preview)
            return outcome
        if step.shared.journal.has_added:
            entry["table"] = {"mark": step.shared.journal.mark.model_dump(), "doubt": work.has_doubt}
            entry["usage"] = (result and result.spent) or entry.get("usage", {})
            entries.record(entry)
        await self.checkpoint()
        self.parked.has_task |= work.has_tasks
        self._park_table(step.shared.batch, result or BatchResult())
        raise ParkedError

    def _park_table(self, batch: Batch, result: BatchResult) -> None:
        if login := next((wait for wait in result.waits if wait.kind == "login"), None):
            raise NeedsLoginError(login)
        if result.paused or result.session_worker:
            raise BatchInterruptError(BatchResult(paused=result.paused, session_worker=result.session_worker))
        for wait in result.waits:
            wait.message = f"For row {self.entries.index + 1}: {wait.message}"
            where = batch.run.model_dump(include={"journal", "generation", "flow"})
            wait.table = wait.table or InnerTable(**where, unit=batch.unit, step=batch.step)
        event = (result.progress or {}).get("event", "")
        self.parked.for_key |= self.top.key_awaited
        wake_in = result.wake_in or (0 if result.waits or event or self.top.key_awaited else _TICK_SECONDS)
        self.parked.add(Parked(due=wake_in and self.now() + wake_in, waits=result.waits, event=event))

    async def _may_go_on(self) -> None:
        await self.checkpoint()
        if self.top.is_over:
            raise BatchOverError

    async def _cancellable(self, work: Awaitable[T]) -> T | None:
        """None if `stop` has cut it short. The call's entry then says what that left."""
        task = asyncio.current_task()
        assert task
        self._handles.append(task)
        try:
            return await work
        except asyncio.CancelledError:
            if not self.failure:
                raise
            return None
        finally:
            self._handles.remove(task)
            task.uncancel()

    async def _rest(self, due: float) -> None:
        """A branch waits where it is for as long as another is at work. When all of them wait, the row is parked."""
        self._resting += 1
        try:
            while (left := due - self.now()) > 0:
                await self.checkpoint()
                if self.running_steps <= self._resting:
                    self.parked.add(Parked(due=due))
                    raise ParkedError
                await asyncio.sleep(min(left, _TICK_SECONDS))
        finally:
            self._resting -= 1
