"""Takes a row's job as far as it can go for now."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any

from chainstay.clients.workflow_ids import child_id
from chainstay.engine import queries
from chainstay.engine.batch_context import HEAVY, BatchContext
from chainstay.engine.call import Call, CallContext, Prepare
from chainstay.engine.call_pipeline import CallPipeline
from chainstay.engine.first_state import TUNING, plan_of
from chainstay.engine.inline.row_run import RowRun
from chainstay.engine.inline.steps import InnerSteps
from chainstay.engine.inner_entries import KEYS_UNIT, EarlierPages, InnerEntries
from chainstay.engine.once import OnceKeys
from chainstay.engine.retry_plan import let_recoveries_stand
from chainstay.engine.sender import TableRow
from chainstay.engine.write_ledger import Written, written
from chainstay.errors import ChainstayError
from chainstay.flow import graph
from chainstay.flow.model import InPlaceFlow
from chainstay.protocol.batch import Job, JournalMark, Outcome
from chainstay.protocol.messages import Value
from chainstay.protocol.record import Failure
from chainstay.protocol.state import State, StepState
from chainstay.storage.journal import Journal, generation_folder
from chainstay.templates.sandbox import ENVIRONMENT
from chainstay.walk.flow_run import ParkedError, StoppedError
from chainstay.walk.graph_walk import GraphWalk
from chainstay.walk.jobs import RUNNERS
from chainstay.walk.units import Unit

_CANCELLED = Failure(code="cancelled", message="The run was stopped.")


@cache
def _blank_state() -> State:
    """Copying it costs a fiftieth of building one. It has no input, since the row's scope has that."""
    return State.model_construct(tuning=TUNING, input=None)  # type: ignore[arg-type, call-arg]


def make_pipeline(shared: BatchContext, prepare: Prepare) -> CallPipeline:
    return CallPipeline(shared, prepare, InlineJobs(shared).run)


class InlineJobs:
    """The jobs of one batch's step."""

    def __init__(self, shared: BatchContext) -> None:
        self._shared = shared
        self._earlier = EarlierPages(shared.runtime.blobs)
        self._steps: dict[str, InnerSteps] = {}

    async def run(self, row: TableRow, call: Call, context: CallContext) -> tuple[Job, bool]:
        """Gives the job, with no outcome if the row is now `parked`, and whether it was cancelled meanwhile."""
        shared, has_key = self._shared, "shared" in row.entry
        await shared.top.redacted.load()
        if has_key:
            await shared.journal.commit()  # A retry must find the key's journal before anything is sent from it.
            entries = context.entries = await self._entries_of_key(row, context)
        else:
            entries = context.entries = row.inside or await self._entries_in_page(row)
        job = await call.send()
        name = job.data["flow"] if job.kind == "flow" else shared.batch.run.flow
        if not has_key:
            if name not in self._steps:
                self._steps[name] = await self._inner_steps(job, name, context, entries.journal)
            return job, await self._walk(row, job, context, self._steps[name], entries)
        steps = await self._inner_steps(job, name, context, entries.journal)
        try:
            return job, await self._walk(row, job, context, steps, entries)
        finally:
            await entries.journal.flush()
            await shared.top.flush_inside()
            steps.close()

    async def _walk(
        self, row: TableRow, job: Job, context: CallContext, steps: InnerSteps, entries: InnerEntries
    ) -> bool:
        entry, shared = row.entry, self._shared
        path = f"{entry['unit']}/{entry['key']}" if entries is row.inside else context.job_name
        run = RowRun(self._state(job, steps), steps, entries, path, self._scope(row, job, context, steps))
        work = asyncio.create_task(self._work(run, job, steps, entries, path))
        limit = shared.step.timeout if job.kind == "flow" else None
        timer, cancelled = None, False
        if limit:
            late = Failure(code="timeout", message=f"The flow {steps.run.flow} did not end within {limit:g} s.")
            timer = asyncio.get_running_loop().call_later(entry["at"] + limit - shared.now(), run.stop, late)
        while not work.done():
            try:
                await asyncio.wait([work])
            except asyncio.CancelledError:
                cancelled = True
                run.stop(_CANCELLED)
        if timer:
            timer.cancel()
            run.parked.due = min(run.parked.due or float("inf"), entry["at"] + limit)  # type: ignore[operator]
        job.outcome = work.result() or (Outcome(error=run.failure) if run.failure else None)
        if usage := entries.usage(path):
            entry["usage"] = usage
        if run.interrupt and not cancelled:
            raise run.interrupt
        if job.outcome:
            await self._account_for_calls(job.outcome, entries, path)
        else:
            row.parked = run.parked
        return cancelled

    async def _work(self, run: RowRun, job: Job, steps: InnerSteps, entries: InnerEntries, path: str) -> Outcome | None:
        """None if it has stopped, or must wait."""
        with suppress(StoppedError, ParkedError):
            if job.kind != "flow":
                planned = next(step for step in steps.plan if step.id == self._shared.batch.step)
                return await RUNNERS[job.kind](run, Unit(planned, "job"), job)
            if entries.earlier:
                await self._take_up(run, steps, entries, path)
            await GraphWalk(run).ended()
            if not run.failure and all(step.ended for step in run.state.steps.values()):
                return await self._outcome(run, steps)
        return None

    async def _outcome(self, run: RowRun, steps: InnerSteps) -> Outcome:
        state, top = run.state, self._shared.top
        if state.output_reads is None:
            return state.outcome(Value(data={"result": await top.values.unpack(state.last_output())}), None)
        redacted, scope = top.redacted.inside(by_templates=True), await run.scope(state.scope(state.output_reads))
        try:
            compute = partial(top.compute, heavy=steps.recorded.output_may_take_long)
            output = await queries.flow_output(steps.recorded, redacted, redacted.watched(scope), compute)
        except ChainstayError as error:
            if not state.has_withheld():
                return state.outcome(Value(), Failure(code=error.code, message=error.message))
            output = None
        return state.outcome(Value(data={"result": output}), None)

    async def _account_for_calls(self, outcome: Outcome, entries: InnerEntries, path: str) -> None:
        """A write in doubt is the job's failure, whatever else went wrong, or a fallback would repeat it."""
        outcome.wrote = entries.has_write(path)
        for entry in entries.under(path) if outcome.error else ():
            unknown = entry.get("error", {}).get("code") == "outcome_unknown"
            in_doubt = unknown or (written(entry) is Written.MAYBE and not entry.get("job"))
            if in_doubt and entry["state"] != "skipped" and outcome.error and outcome.error.code != "outcome_unknown":
                message = f"{outcome.error.message} A write of the step {entry['of'][1]} is in doubt."
                outcome.error = Failure(code="outcome_unknown", message=message, details=outcome.error.details)
            if entry["state"] == "job" and "shared" in entry:  # It was waiting, and will not go on.
                await OnceKeys(self._shared).release(entry | {"write": True})

    async def _take_up(self, run: RowRun, steps: InnerSteps, entries: InnerEntries, path: str) -> None:
        """What a retry, or another run with the job's `once` key, must see to before it goes on."""
        if steps.run.shared:  # For a retry of the run itself, `retry` has checked that.
            flows = [
                steps.recorded,
                *(each for step in steps.recorded.flow.steps for each in steps.recorded.inside(step)),
            ]
            for entry in entries.under(path):
                if written(entry) is not Written.NO and not any(entry["of"][1] in each.steps for each in flows):
                    raise ChainstayError(
                        "invalid_flow",
                        f"The step {entry['of'][1]} has written under this `once` key, and is now missing, so another "
                        "step could send the same write again. Give the step its id back, or `once forget` the key.",
                    )

        async def has_write(unit: str) -> bool:
            return entries.has_write(f"{path}/{unit}")

        errors = {old["of"][1]: Failure(**old["error"]) for _, old in entries.earlier.values() if "error" in old}
        await let_recoveries_stand(
            run.state, {name: StepState(error=error) for name, error in errors.items()}, has_write
        )

    def _state(self, job: Job, steps: InnerSteps) -> State:
        is_flow, flow = job.kind == "flow", steps.recorded.flow
        budgets = [self._shared.batch.tokens_left, flow.max_total_tokens if is_flow else None]
        own = {
            "run": steps.run,
            "plan": steps.plan,
            "steps": {} if is_flow else {self._shared.batch.step: StepState()},
            "units": {},
            "output_reads": steps.recorded.output_reads,
            "max_tokens": min((each for each in budgets if each is not None), default=None),
        }
        return _blank_state().model_copy(update=own)

    def _scope(self, row: TableRow, job: Job, context: CallContext, steps: InnerSteps) -> dict[str, Any]:
        if job.kind != "flow" or isinstance(steps.recorded.flow, InPlaceFlow):
            return context.scope | ({HEAVY: True} if steps.sees_large_values else {})
        began = datetime.fromtimestamp(row.entry["at"], UTC).isoformat()
        about = {"id": child_id(steps.run, context.key), "started_at": began, "scheduled_at": steps.run.scheduled_at}
        scope = {"steps": {}, "run": about, ENVIRONMENT: context.scope[ENVIRONMENT], "input": job.data["input"]}
        return scope | ({} if job.data["rows"] is None else {"rows": job.data["rows"], HEAVY: True})

    async def _inner_steps(self, job: Job, name: str, context: CallContext, journal: Journal) -> InnerSteps:
        shared, run = self._shared, context.job_run
        recorded = shared.recorded.flows[name]
        if job.kind == "flow":
            run = run.model_copy(update={"flow": name, "options": context.sub_flow_options})
        steps = InnerSteps(shared, run, recorded, await plan_of(shared.runtime, recorded), journal, make_pipeline)
        inner = [step for step in steps.plan if job.kind == "flow"]
        reads = {*(name for step in inner for name in step.reads), *(recorded.output_reads or ())}
        own = graph.reads(recorded.flow, [v for field, v, _ in shared.step.templates() if field != "for_each"])
        steps.sees_large_values = shared.has_large_values(reads if job.kind == "flow" else own)
        return steps

    async def _entries_in_page(self, row: TableRow) -> InnerEntries:
        shared, entry = self._shared, row.entry
        entries = InnerEntries(shared.journal, row.page, entry["i"], row.inner, torn=row.torn)
        for generation, number, index in entry.get("earlier", ()):
            folder = generation_folder(shared.batch.run, shared.batch.unit, generation)
            entries.add_earlier(generation, await self._earlier.page(folder, number), index)
        return entries

    async def _entries_of_key(self, row: TableRow, context: CallContext) -> InnerEntries:
        """Under a `once` key they are in the key's journal, where the next run with that key finds them."""
        shared, run = self._shared, context.job_run
        *before, folder = (generation_folder(run, KEYS_UNIT, each) for each in range(run.generation + 1))
        earlier = [await self._earlier.page(each, 0) for each in before]
        journal = Journal(shared.runtime.blobs, folder, shared.journal.about, JournalMark(), shared.journal.mark.newest)
        page = await journal.open(0)
        entries = InnerEntries(journal, 0, row.entry["i"], page.inner.get(row.entry["i"], {}), torn=page.torn)
        for generation, old in enumerate(earlier):
            for index in old.inner or [0]:
                entries.add_earlier(generation, old, index)
        return entries
