"""Takes a row's job as far as it can go for now."""

import asyncio
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any

from cachetools import LRUCache

from chainstay.clients.workflow_ids import child_id
from chainstay.engine import once, queries
from chainstay.engine.batch_context import HEAVY, BatchContext
from chainstay.engine.call import Call, CallContext, Prepare
from chainstay.engine.call_pipeline import CallPipeline
from chainstay.engine.first_state import TUNING, plan_of
from chainstay.engine.inline.row_run import RowRun
from chainstay.engine.inline.steps import InnerSteps
from chainstay.engine.inner_entries import KEYS_UNIT, EarlierPages, InnerEntries
from chainstay.engine.retry_plan import let_recoveries_stand
from chainstay.engine.table_row import Parked, TableRow
from chainstay.engine.write_ledger import Written, stands_in_doubt, written
from chainstay.errors import ChainstayError
from chainstay.flow import graph
from chainstay.flow.model import InPlaceFlow
from chainstay.json_values import digest
from chainstay.protocol.batch import Job, JournalMark, Outcome
from chainstay.protocol.interrupts import BatchOverError
from chainstay.protocol.messages import Value
from chainstay.protocol.record import Failure
from chainstay.protocol.state import State, StepState, catcher_unit
from chainstay.storage.entries import SETTLED, Entry
from chainstay.storage.journal import Journal, generation_folder
from chainstay.templates.sandbox import ENVIRONMENT
from chainstay.walk.flow_run import ParkedError, StoppedError
from chainstay.walk.graph_walk import GraphWalk
from chainstay.walk.jobs import RUNNERS
from chainstay.walk.units import Unit

_CANCELLED = Failure(code="cancelled", message="The run was stopped.")
_MOST_PLACES_KEPT = 2000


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
        self._parked: LRUCache[tuple[Any, ...], RowRun] = LRUCache(_MOST_PLACES_KEPT)
        """Jobs that wait for a time. One that this pass comes back to goes on from its place, and not from the top."""

    async def run(self, row: TableRow, call: Call, context: CallContext) -> tuple[Job, bool]:
        """Gives the job, with no outcome if the row is now `parked`, and whether it was cancelled meanwhile."""
        shared, entry = self._shared, row.entry
        await shared.top.redacted.load()
        if key := entry.get("shared"):
            await shared.journal.commit()  # A retry must find the key's journal before anything is sent from it.
        name = (entry["key"], *(key or ()))
        run = self._parked.pop(name, None) or await self._begin(row, call, context)
        if key:
            run.steps.reopen()
        try:
            cancelled = await self._walk(run, entry)
        finally:
            if key:
                await run.entries.journal.flush()
                await shared.top.flush_inside()
                run.steps.close()
        is_replaced = shared.heartbeat.given_up or shared.top.journal.fenced or run.entries.journal.fenced
        if is_replaced and run.job.outcome and run.job.outcome.error:  # It could not give up its `once` key.
            run.interrupt = BatchOverError()
        if run.job.outcome and (cancelled or not run.interrupt):
            await self._end(run, entry, run.job.outcome)
            return run.job, cancelled
        self._park(run, row)
        if run.interrupt and not cancelled:
            raise run.interrupt
        if run.parked.is_timed:
            self._parked[name] = run
        row.parked, run.parked = run.parked, Parked()
        return run.job, cancelled

    async def _begin(self, row: TableRow, call: Call, context: CallContext) -> RowRun:
        entry = row.entry
        if has_key := "shared" in entry:
            entries = context.entries = await self._entries_of_key(row, context)
        else:
            entries = context.entries = row.inside or await self._entries_in_page(row)
        job = await call.send()
        job.data = dict(entry.get("place", job.data))
        name = job.data["flow"] if job.kind == "flow" else self._shared.batch.run.flow
        steps = (not has_key and self._steps.get(name)) or await self._inner_steps(job, name, context, entries.journal)
        if not has_key:
            self._steps[name] = steps
        path = f"{entry['unit']}/{entry['key']}" if entries is row.inside else context.job_name
        run = RowRun(job, self._state(job, steps), steps, entries, path, self._scope(row, job, context, steps))
        if entries.earlier and job.kind == "flow":
            await self._take_up(run)
        return run

    async def _walk(self, run: RowRun, entry: Entry) -> bool:
        """Says whether it was cancelled."""
        work = asyncio.create_task(self._work(run))
        limit = self._shared.step.timeout if run.job.kind == "flow" else None
        timer, cancelled = None, False
        if limit:
            late = Failure(code="timeout", message=f"The flow {run.steps.run.flow} did not end within {limit:g} s.")
            timer = asyncio.get_running_loop().call_later(entry["at"] + limit - run.now(), run.stop, late)
        while not work.done():
            try:
                await asyncio.wait([work])
            except asyncio.CancelledError:
                cancelled = True
                run.stop(_CANCELLED)
        if timer and limit:
            timer.cancel()
            run.parked.add(Parked(due=entry["at"] + limit))
        run.job.outcome = work.result() or (Outcome(error=run.failure) if run.failure else None)
        return cancelled

    async def _work(self, run: RowRun) -> Outcome | None:
        """None if it has stopped, or must wait."""
        once.markers_around.set((*once.markers_of_jobs(self._shared), _marker(run)))
        try:
            if run.job.kind != "flow":
                planned = next(step for step in run.steps.plan if step.id == self._shared.batch.step)
                return await RUNNERS[run.job.kind](run, Unit(planned, "job"), run.job)
            run.walk = run.walk.resume() if run.walk else GraphWalk(run)
            await run.walk.ended()
            if not run.failure and all(step.ended for step in run.state.steps.values()):
                return await self._outcome(run, run.steps)
        except (StoppedError, ParkedError):
            pass
        except Exception as error:
            run.fault(error, self._shared.batch.step)
        return None

    def _park(self, run: RowRun, row: TableRow) -> None:
        """Enters what a pass must know of the job without walking it."""
        entry, parked, before = row.entry, run.parked, row.entry.copy()
        if run.top.tokens_used and (usage := run.entries.usage(run.path)):
            entry["usage"] = usage
        if parked.is_timed and not (parked.has_task or run.interrupt):
            entry.update({"due": parked.due, "asleep": not parked.backs_off})
        if run.job.kind == "repeat" and not run.job.data.get("collected"):
            entry["place"] = dict(run.job.data)
        if parked.has_task or parked.backs_off or not parked.is_timed or entry.get("holds_doubt"):
            entry["holds_doubt"] = bool(_first_doubt(run))
        if entry != before:
            self._shared.record(row)

    async def _end(self, run: RowRun, entry: Entry, outcome: Outcome) -> None:
        """A write in doubt is the job's failure, whatever else went wrong, or a fallback would repeat it."""
        if usage := run.entries.usage(run.path):
            entry["usage"] = usage
        entry.pop("place", None)
        outcome.wrote = run.entries.has_write(run.path)
        run.top.key_freed |= run.top.key_awaited
        if not (error := outcome.error):
            return
        if error.code != "outcome_unknown" and (doubt := _first_doubt(run)):
            message = f"{error.message} A write of the step {doubt['of'][1]} is in doubt."
            outcome.error = Failure(code="outcome_unknown", message=message, details=error.details)
        if any(each.get("job") and each["state"] not in SETTLED for each in run.entries.under(run.path)):
            await once.abandon(self._shared.runtime.blobs, _marker(run))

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

    async def _take_up(self, run: RowRun) -> None:
        """What a retry, or another run with the job's `once` key, must see to before it goes on."""
        steps, entries, path = run.steps, run.entries, run.path
        if steps.run.shared:  # For a retry of the run itself, `retry` has checked that.
            inner = (each for step in steps.recorded.flow.steps for each in steps.recorded.inside(step))
            flows = {each.flow.name: each for each in inner}
            for entry in entries.under(path):
                if written(entry) is Written.NO:
                    continue
                flow, name = entry["of"]
                step = flows.get(flow, steps.recorded).steps.get(name)
                if not step or bool(step.catches) != (f"{catcher_unit('', name)}/" in f"{entry['unit']}/"):
                    raise ChainstayError(
                        "invalid_flow",
                        f"The step {name} has written under this `once` key, and is now missing or elsewhere, so the "
                        "same write could be sent again. Give it its id and its place back, or `once forget` the key.",
                    )

        async def has_write(unit: str) -> bool:
            return entries.has_write(f"{path}/{unit}")

        errors = {old["of"][1]: Failure(**old["error"]) for old in entries.under(path) if "error" in old}
        await let_recoveries_stand(
            run.state, {name: StepState(error=error) for name, error in errors.items()}, has_write
        )

    def _state(self, job: Job, steps: InnerSteps) -> State:
        own = {
            "run": steps.run,
            "plan": steps.plan,
            "steps": {} if job.kind == "flow" else {self._shared.batch.step: StepState()},
            "units": {},
            "output_reads": steps.recorded.output_reads,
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


def _marker(run: RowRun) -> str:
    return f"{run.entries.journal.folder}/abandoned-{digest(run.path.encode())[:20]}"


def _first_doubt(run: RowRun) -> Entry | None:
    return next((entry for entry in run.entries.under(run.path) if stands_in_doubt(entry)), None)
