"""The part of a run that its page shows in full: the input, the output, a step, or one row of a step."""

from dataclasses import dataclass, field, replace
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from chainstay.engine.inner_entries import InnerEntries
from chainstay.engine.runtime import Runtime
from chainstay.flow.step import Step
from chainstay.protocol.messages import Launch, Run, Value
from chainstay.protocol.record import Record, StepRecord
from chainstay.runs import calls as inside
from chainstay.runs.excerpts import Excerpt, excerpt, read_excerpt
from chainstay.runs.exports import table_of
from chainstay.runs.handle import View
from chainstay.runs.rows import OUTCOMES, RowFilter, ShownRow, StepRows, TableRows
from chainstay.runs.steps import StepCalls, calls_by_generation, find_step, latest_calls
from chainstay.storage.entries import Entry
from chainstay.storage.launches import launch_of
from chainstay.storage.values import Table
from chainstay.web.bodies import number, text
from chainstay.web.console import PATIENCE, console_of

_ROWS = 50
_COLUMNS = 40
_TURNS = 25
_STEPS = 100


@dataclass
class Grid:
    """A page of a table."""

    rows: list[ShownRow]
    columns: list[str]
    hidden_columns: int
    total: int
    first: int
    following: int | None
    wanted: RowFilter
    codes: list[str]
    outcomes: tuple[str, ...]
    """Those that its rows can have; none for a table that no step has marked."""
    has_calls: bool
    size: int = _ROWS


@dataclass
class ShownCall:
    """One call, with what lies inside it."""

    entry: Entry
    sent: Excerpt | None = None
    answer: Excerpt | None = None
    attempts: list[tuple[int, inside.Attempt]] = field(default_factory=list)
    """Each with its generation."""
    sub_flow: str | None = None
    rounds: list[tuple[int, "ShownCall"]] = field(default_factory=list)
    steps: list["ShownCall"] = field(default_factory=list)
    """The steps of a row's sub-flow."""
    conversation: inside.Conversation | None = None
    streamed: str = ""
    page_size: int = _TURNS
    """How many rounds or turns a page shows."""


@dataclass
class Part:
    kind: str
    """`input`, `output` or `step`."""
    step: Step | None = None
    record: StepRecord | None = None
    row: ShownRow | None = None
    value: Excerpt | None = None
    grid: Grid | None = None
    call: ShownCall | None = None


def row_filter(request: Request) -> RowFilter:
    outcome, code, words = (text(request.query_params, name).strip() for name in ("outcome", "code", "find"))
    return RowFilter(outcome, code, words)


async def chosen_part(request: Request, view: View, run: Run) -> Part:
    runs, given = console_of(request).runs, request.query_params
    name = text(given, "step") or (
        "" if text(given, "show") in ("input", "output") else _telling_step(view.record, run)
    )
    if name:
        return await _step(request, view, run, name)
    values = runs.runtime.values(run)
    if text(given, "show") == "input" or view.output is None:
        launch = await launch_of(runs.runtime.blobs, run)
        part = Part("input", value=await read_excerpt(values, launch.input))
        table = await values.unpack(launch.rows) if launch.rows else None
    else:
        part = Part("output", value=await read_excerpt(values, view.output))
        table = stored_table(part.value and part.value.value)
    return part if table is None else await _with_table(request, view, part, TableRows(values.blobs, table))


async def _with_table(request: Request, view: View, part: Part, rows: TableRows) -> Part:
    """A page of the part's table, or the one row that has been opened."""
    if "row" in request.query_params:
        row = await one_row(request, rows)
        return replace(part, row=row, value=excerpt(row.cells), call=None)
    step = part.record if isinstance(rows, StepRows) else None
    return replace(part, grid=await _grid(request, view.record, rows, step))


def stored_table(output: Any) -> Table | None:
    """The table that an output is downloaded as, or else the first among its fields."""
    candidates = [table_of(output), *(output.values() if isinstance(output, dict) else ())]
    return next((each for each in candidates if isinstance(each, Table)), None)


def _telling_step(record: Record, run: Run) -> str:
    """The step that a visitor most likely came for. With none, that is the output."""
    steps = record.steps
    if record.error and record.error.step in steps:
        return record.error.step
    withheld = {name: step.preview.withheld for name, step in steps.items() if step.preview and step.preview.withheld}
    if run.options.dry_run and record.status == "completed" and withheld:
        return max(withheld, key=withheld.__getitem__)
    begun = [name for name, step in steps.items() if step.status not in ("pending", "skipped")]
    under_way = [name for name in begun if steps[name].status in ("running", "waiting")]
    return "" if record.status == "completed" else next(iter([*under_way, *reversed(begun)]), "")


async def _step(request: Request, view: View, run: Run, name: str) -> Part:
    runtime, record = console_of(request).runs.runtime, view.record.steps.get(name, StepRecord())
    part = Part("step", await find_step(runtime, run, name), record)
    calls = await latest_calls(runtime, run, name, record)
    if calls and calls.source is not None:
        rows = StepRows(runtime.blobs, calls, ended=record.status not in ("running", "waiting"))
        part = await _with_table(request, view, part, rows)
        if part.row and part.row.entry:
            part.call = await _call(request, calls, part.row.entry, await rows.inside(part.row.entry))
    elif calls and calls.entry:
        part.call = await _call(request, calls, calls.entry)
        part.call.attempts = await _every_attempt(runtime, run, name)
        if record.status == "running" and calls.step.spends_tokens:
            turns = part.call.conversation.turns if part.call.conversation else []
            streamed = await inside.streamed_text(runtime, run, name)
            part.call.streamed = "" if turns and streamed == turns[-1].text else streamed
        if (table := stored_table(part.call.answer and part.call.answer.value)) is not None:
            part = await _with_table(request, view, part, TableRows(runtime.blobs, table))
    return part


async def one_row(request: Request, rows: TableRows) -> ShownRow:
    wanted = number(request.query_params, "row", 1)
    if not 1 <= wanted <= len(rows.table):
        raise HTTPException(404, f"There is no row {wanted:,}. The table has {len(rows.table):,}.")
    return (await rows.page(RowFilter(), wanted, 1)).rows[0]


async def _grid(request: Request, record: Record, rows: TableRows, step: StepRecord | None) -> Grid:
    wanted, first = row_filter(request), max(number(request.query_params, "from", 1), 1)
    found = await rows.page(wanted, first, _ROWS, PATIENCE)
    marked = "_success" in rows.table.columns
    columns = dict.fromkeys(name for name in rows.table.columns if not name.startswith("_"))
    columns |= dict.fromkeys(name for row in found.rows for name in row.cells)
    counted = [step] if step else record.steps.values()
    codes = {code for each in counted if each.rows for code in each.rows.errors}
    return Grid(
        rows=found.rows,
        columns=list(columns)[:_COLUMNS],
        hidden_columns=max(len(columns) - _COLUMNS, 0),
        total=len(rows.table),
        first=first,
        following=found.following,
        wanted=wanted,
        codes=sorted({*codes, *(row.code for row in found.rows), wanted.code} - {""}),
        outcomes=OUTCOMES if step else OUTCOMES[:2] if marked else (),
        has_calls=step is not None,
    )


async def _call(request: Request, calls: StepCalls, entry: Entry, inner: InnerEntries | None = None) -> ShownCall:
    runtime, given = console_of(request).runs.runtime, request.query_params
    call = await _exchange(runtime, calls.run, entry, packed=calls.source is None)
    call.attempts = [(calls.generation, each) for each in inside.attempts_of(entry)]
    if launch := await inside.sub_flow_of(runtime, calls, entry):
        call.sub_flow, call.sent = launch.run.id, await _given_to(runtime, launch)
    first = max(number(given, "turn", 1) - 1, 0)
    for count, each in enumerate(await inside.rounds_of(runtime, calls, entry, first, _TURNS), first + 1):
        call.rounds.append((count, await _exchange(runtime, calls.run, each, packed=True)))
    turn = first if "turn" in given else None
    call.conversation = await inside.conversation_of(runtime, calls, entry, inner, turn, _TURNS)
    if inner and not call.conversation:
        call.steps = [await _exchange(runtime, calls.run, each, packed=True) for each in inner.calls()[:_STEPS]]
    return call


async def _exchange(runtime: Runtime, run: Run, entry: Entry, *, packed: bool) -> ShownCall:
    """A single call's answer is stored packed, and a row's as it is."""
    call, request = ShownCall(entry), entry.get("request", {})
    if sent := request.get("arguments", request.get("message")):
        call.sent = excerpt(sent)
    if "value" in entry and "rejected" not in entry:
        answer = entry["value"]
        call.answer = await read_excerpt(runtime.values(run), Value(**answer)) if packed else excerpt(answer)
    return call


async def _given_to(runtime: Runtime, launch: Launch) -> Excerpt | None:
    given = await read_excerpt(runtime.values(launch.run), launch.input)
    return given if given.value or given.cut else None


async def _every_attempt(runtime: Runtime, run: Run, name: str) -> list[tuple[int, inside.Attempt]]:
    """Through the run's retries too. What a retry kept is listed where it happened."""
    found = [
        (calls.generation, attempt)
        async for calls in calls_by_generation(runtime, run, name)
        if calls.entry and not calls.entry.get("kept")
        for attempt in inside.attempts_of(calls.entry)
    ]
    return sorted(found, key=lambda each: (each[0], each[1].number))
