"""Walks the graph: starts each step once its parents have ended, and applies the policy that every step has."""

import asyncio
from typing import Any, Literal

from chainstay.protocol import names
from chainstay.protocol.batch import Outcome
from chainstay.protocol.messages import Value
from chainstay.protocol.record import Failure
from chainstay.protocol.state import Evaluated, Planned, Progress, Query, StepState, catcher_unit
from chainstay.walk.flow_run import ParkedError, StoppedError
from chainstay.walk.units import Driver, Unit

_NEEDS_A_WRITE = "It needs the result of a call that the dry run did not send."


class GraphWalk:
    """Runs a flow's steps in their order, each in a task of its own."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._run = driver.run
        self._steps = self._run.state.steps
        self._children: dict[str, list[Planned]] = {step.id: [] for step in self._run.state.plan}
        self._catchers: dict[str, list[Planned]] = {step.id: [] for step in self._run.state.plan}
        self._started: set[str] = set()
        self._room = asyncio.Semaphore(self._run.tuning.steps_at_once)
        for position, step in enumerate(self._run.state.plan):
            state = self._steps.setdefault(step.id, StepState())
            state.name, state.position, state.progress = step.title, position, None
            self._run.changed.add(step.id)
            for parent in step.parents:
                self._children[parent].append(step)
            for caught in step.catches:
                self._catchers[caught].append(step)
        self._tasks: set[asyncio.Task[None]] = set()
        self._parked: list[Planned] = []
        self._start_ready(self._run.state.plan)

    async def ended(self) -> None:
        while running := [task for task in self._tasks if not task.done()]:
            await asyncio.wait(running)

    def resume(self) -> "GraphWalk":
        """Starts the steps that were parked again."""
        parked, self._parked = self._parked, []
        self._started.difference_update(step.id for step in parked)
        self._start_ready(parked)
        return self

    def _start_ready(self, candidates: list[Planned]) -> None:
        for step in candidates:
            ready = all(self._steps[parent].ended for parent in step.parents)
            if ready and not self._steps[step.id].ended and step.id not in self._started:
                self._started.add(step.id)
                self._run.running_steps += 1
                task = asyncio.create_task(self._visit(step))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def _visit(self, step: Planned) -> None:
        state = self._steps[step.id]
        try:
            if not step.catches and self._is_reached(step):
                async with self._room:
                    await self._perform(step, step.id, {})
                self._run.forget(step.id)
            elif state.status == "pending":
                state.status = "skipped"
            state.ended = True
            self._run.changed.add(step.id)
            self._start_ready(self._children[step.id])
        except StoppedError:
            pass
        except ParkedError:
            self._parked.append(step)
        except Exception as error:
            self._run.fault(error, step.id)  # A run that hung would hide even a fault of ours.
        finally:
            self._run.running_steps -= 1

    def _is_reached(self, step: Planned) -> bool:
        taken = (label in self._steps[name].labels for name, labels in step.after.items() for label in labels)
        return all(self._steps[name].open for name in step.needs) and (not step.after or any(taken))

    async def _perform(self, step: Planned, key: str, seen: dict[str, Value]) -> Outcome:
        """Runs a step and whatever catches it. Gives what stands as its outcome, or stops the run."""
        run, state = self._run, self._steps[step.id]
        await run.checkpoint()
        unit = Unit(step, key, run.state.scope(step.reads) | seen)
        if state.status not in ("running", "failed"):
            state.status, state.started = "running", run.now()
            run.changed.add(step.id)
        try:
            outcome, labels = await self._attempt(unit)
        except StoppedError:
            blamed = run.failure if run.failure and run.failure.step == step.id else None
            self._record(unit, Outcome(error=blamed or Failure(code="cancelled", message="The run was stopped.")))
            raise
        self._record(unit, outcome)
        failure = outcome.error
        if failure and run.failure:
            raise StoppedError
        if failure is None:
            state.output, state.labels, state.open = outcome.value, labels, True
        elif step.continue_on_error and not outcome.halt:
            output = Value(
                data={"error": failure.model_dump(include={"code", "message", "details"}, exclude_none=True)}
            )
            state.output, state.labels, state.open = output, ["failure"], True
            outcome = Outcome(value=output)
        elif run.state.run.is_stopped_by(failure.details):
            run.stop(failure)
            raise StoppedError
        else:
            outcome = await self._catch(step, key, failure) or outcome
        if not outcome.skipped:
            await run.sleep(f"{key}/after", step.delay_after)
        return outcome

    async def _attempt(self, unit: Unit) -> tuple[Outcome, list[str]]:
        run, step = self._run, unit.step
        if step.conditional and unit.key not in run.state.units:
            wanted = await self._evaluate(unit, "when", Value())
            if not wanted.plain:
                return self._unless_dry(Outcome(error=wanted.error, skipped=not wanted.error)), []
            run.state.units[unit.key] = Progress()
        await run.sleep(f"{unit.key}/before", step.delay_before)
        outcome = self._unless_dry(await self._driver.settle(unit))
        if outcome.error or outcome.skipped or not step.routes or run.failure:
            return outcome, [] if outcome.skipped and not outcome.preview else ["success"]
        labels = await self._evaluate(unit, "route", outcome.value)
        return outcome.model_copy(update={"error": labels.error}), labels.plain or []

    async def _evaluate(self, unit: Unit, field: Literal["when", "route"], output: Value) -> Evaluated:
        query = Query(run=self._run.state.run, step=unit.step.id, field=field, scope=unit.scope, output=output)
        return await self._run.local(names.EVALUATE, query, Evaluated, f"{unit.step.id}: {field}")

    def _unless_dry(self, outcome: Outcome) -> Outcome:
        if outcome.error and outcome.error.code == "template" and self._run.state.has_withheld():
            return Outcome(skipped=True, notes=[_NEEDS_A_WRITE])
        return outcome

    async def _catch(self, step: Planned, key: str, failure: Failure) -> Outcome | None:
        """Gives the outcome that stands in for the failed step's, if a catcher recovers."""
        error: dict[str, Any] = failure.model_dump(exclude_none=True)
        handled, taken_over, stand_in = False, False, None
        for catcher in self._catchers[step.id]:
            if catcher.handles(step.id, failure.code) and not (catcher.recover and taken_over):
                outcome = await self._perform(catcher, catcher_unit(key, catcher.id), {"error": Value(data=error)})
                # A write in doubt that a person has skipped may have been made, so no other fallback repeats it.
                acted = not outcome.skipped or outcome.wrote
                handled |= acted or outcome.preview is not None
                taken_over |= catcher.recover and acted and not outcome.error
                if catcher.recover and not outcome.skipped and not outcome.error:
                    stand_in = outcome
        if not handled:
            self._run.stop(failure)
            raise StoppedError
        if stand_in:
            state = self._steps[step.id]
            state.output, state.labels, state.open, state.recovered = stand_in.value, ["success"], True, True
        return stand_in

    def _record(self, unit: Unit, outcome: Outcome) -> None:
        step, state = unit.step, self._steps[unit.step.id]
        progress = self._run.state.units.get(unit.key)
        state.mark = progress.mark if progress and progress.mark.newest else None
        if outcome.error:
            state.status = "cancelled" if outcome.error.code == "cancelled" else "failed"
        else:
            state.status = "skipped" if outcome.skipped else "completed"
        now = self._run.now()
        # The workflow's clock stands still during a local activity.
        state.seconds = round(max(now - (state.started or now), outcome.seconds), 3)
        state.error, state.rows, state.preview = outcome.error, outcome.rows, outcome.preview
        state.attempts, state.partial = outcome.attempts, outcome.partial
        for note in outcome.notes:
            self._run.note(step.id, note)
        self._run.changed.add(step.id)
