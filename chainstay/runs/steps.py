"""Finds a step's calls in the journal, and its output."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from chainstay.engine.definitions import RecordedFlow
from chainstay.engine.inner_entries import KEYS_UNIT, InnerEntries
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError, suggest
from chainstay.flow.step import CallStep, Step
from chainstay.protocol.batch import JournalMark
from chainstay.protocol.messages import Run, Value
from chainstay.protocol.record import StepRecord
from chainstay.protocol.state import catcher_unit
from chainstay.storage import result_pages
from chainstay.storage.blobs import Blobs
from chainstay.storage.entries import Entry
from chainstay.storage.journal import Journal, JournalPage, generation_folder, page_folder, read_page
from chainstay.storage.values import Table


@dataclass
class StepCalls:
    """What a step did in one generation: a table of calls, or a single one."""

    run: Run
    step: Step
    unit: str
    generation: int
    source: Table | None = None
    entry: Entry | None = None

    @property
    def folder(self) -> str:
        return generation_folder(self.run, self.unit, self.generation)


async def find_step(runtime: Runtime, run: Run, name: str) -> Step:
    steps = (await runtime.definitions.of(run)).steps
    if name not in steps:
        raise ChainstayError("invalid_input", f"There is no step {name!r}. {suggest(name, steps, 'steps')}")
    return steps[name]


async def calls_by_generation(
    runtime: Runtime, run: Run, name: str, unit: str | None = None
) -> AsyncIterator[StepCalls]:
    """The latest first. A generation that kept the step as it was has none."""
    step, units = (
        await find_step(runtime, run, name),
        [unit] if unit else _units(await runtime.definitions.of(run), name),
    )
    for generation in reversed(range(run.generation + 1)):
        for each in units:
            calls = StepCalls(run, step, each, generation)
            if not step.is_table:
                calls.entry = await single_entry(runtime, calls.folder)
            elif source := await result_pages.read_source(runtime.blobs, calls.folder):
                calls.source = source.table
            if calls.entry or calls.source is not None:
                yield calls


async def latest_calls(runtime: Runtime, run: Run, name: str, record: StepRecord) -> StepCalls | None:
    """An earlier generation's calls do not count for a step that this one has yet to run, or has skipped."""
    calls = await anext(calls_by_generation(runtime, run, name), None)
    stale = calls and calls.generation < run.generation and record.status in ("pending", "running", "skipped")
    return None if stale else calls


async def single_entry(runtime: Runtime, folder: str) -> Entry | None:
    return (await read_page(runtime.blobs, page_folder(folder, 0))).entries.get(0)


async def inner_entries(blobs: Blobs, calls: StepCalls, entry: Entry, page: JournalPage) -> InnerEntries:
    """What lies inside a row's inline job, through all its attempts."""
    journal = Journal(blobs, calls.folder, {}, JournalMark(), None)  # Nothing is added to it.
    found = InnerEntries(journal, 0, entry["i"], page.inner.get(entry["i"], {}))
    if "shared" in entry:
        run = calls.run.model_copy(update={"journal": entry["shared"][0]})
        for generation in range(entry["shared"][1] + 1):
            old = await read_page(blobs, page_folder(generation_folder(run, KEYS_UNIT, generation), 0))
            for index in old.inner:
                found.add_earlier(generation, old, index)
    for generation, number, index in entry.get("earlier", ()):
        folder = page_folder(generation_folder(calls.run, calls.unit, generation), number)
        found.add_earlier(generation, await read_page(blobs, folder), index)
    return found


async def step_output(runtime: Runtime, run: Run, name: str, record: StepRecord) -> Value:
    """A step's own output, and not its catcher's.

    An unfinished table gives its rows so far, and any other step null.
    """
    step, calls = await find_step(runtime, run, name), await latest_calls(runtime, run, name, record)
    if calls and calls.source is not None:
        assert isinstance(step, CallStep)
        values = runtime.values(run)
        rows = await result_pages.rows_so_far(values, step, calls.folder, calls.source)
        shown = {"succeeded", "failed", "skipped", *["remembered"] * bool(step.once)}
        return await values.pack({"rows": rows, **(record.rows.model_dump(include=shown) if record.rows else {})})
    if record.status == "failed" and record.error and step.continue_on_error:
        return Value(data={"error": record.error.model_dump(include={"code", "message", "details"}, exclude_none=True)})
    return Value(**calls.entry["value"]) if calls and calls.entry and calls.entry["state"] == "ok" else Value()


def _units(recorded: RecordedFlow, name: str) -> list[str]:
    """A catcher's calls are kept under the step that it caught."""
    caught = recorded.steps[name].catches
    return [catcher_unit(unit, name) for each in caught for unit in _units(recorded, each)] or [name]
