"""The state that the workflow carries, and the messages of the small activities around the steps."""

from typing import Any, Literal

from pydantic import Field

from chainstay.protocol.batch import Job, JournalMark, Outcome
from chainstay.protocol.decisions import Decision
from chainstay.protocol.messages import Overflow, Run, Value
from chainstay.protocol.record import Counts, Failure, Message, Status, StepRecord, Usage, Wait


class Planned(Message):
    """A step as the workflow sees it."""

    id: str
    title: str
    summary: str = ""
    """What Temporal's history says of its activity."""
    activity: str = ""
    instant: bool = False
    repeats: bool = False
    table: bool = False
    concurrency: int = 1
    timeout: float | None = None
    """Of one attempt at one call."""
    connect_timeout: float = 0
    attempts: int = 1
    needs: list[str] = []
    after: dict[str, list[str]] = {}
    reads: list[str] = []
    conditional: bool = False
    routes: bool = False
    delay_before: float = 0
    delay_after: float = 0
    continue_on_error: bool = False
    catches: list[str] = []
    codes: list[str] = []
    recover: bool = False
    fail_unknown: bool = False
    """A write left in doubt fails instead of waiting, because the flow says what happens then."""

    @property
    def parents(self) -> list[str]:
        return [*self.needs, *self.after, *self.catches]

    def handles(self, step: str, code: str) -> bool:
        # Unless asked to, a fallback neither repeats a write nor goes round a refusal.
        wanted = code in self.codes if self.codes else code not in ("outcome_unknown", "denied", "blocked")
        return wanted and step in self.catches


def catcher_unit(failed_unit: str, catcher: str) -> str:
    return f"{failed_unit}/caught/{catcher}"


class Tuning(Message):
    """The numbers that steer the workflow. Each run is given its own, so that changing one breaks no replay."""

    long_history: int
    """From this many events on, the run continues as new when that would hold nothing up."""
    longest_history: int
    """From this many on, it starts nothing more until it has."""
    steps_at_once: int
    """Temporal fails a workflow that has 2,000 activities pending."""
    memo_bytes: int
    """The most that steps, and that waits, may take of the memo."""


class StepState(StepRecord):
    """A step's record, with what the workflow needs to go on from it."""

    output: Value | None = None
    labels: list[str] = Field(default_factory=list)
    ended: bool = False
    open: bool = False
    """The steps after it may run."""
    recovered: bool = False
    partial: bool = False
    mark: JournalMark | None = None

    @property
    def is_unmended(self) -> bool:
        """It failed, or something inside it did, and no catcher has stood in for it."""
        return (self.partial or self.status == "failed") and not self.recovered


class Progress(Message):
    """How far one unit of calls has come."""

    asked: int = 0
    decisions: dict[str, Decision] = Field(default_factory=dict)
    jobs: list[Job] = Field(default_factory=list)
    mark: JournalMark = Field(default_factory=JournalMark)
    spent: Usage = Field(default_factory=dict)
    """What has been counted before its outcome."""
    outcome: Outcome | None = None


class Pending(Message):
    """A wait that has been put to a person."""

    wait: Wait
    since: float
    unit: str = ""
    row: int | None = None
    """The row whose job it is in."""
    shown: bool = True
    announced: bool = False
    decision: Decision | None = None


class Child(Message):
    """What a run knows of a sub-flow under way. The sub-flow sends this as a signal whenever its waits change."""

    run: str
    waits: list[Wait] = []
    idle: bool = False
    """It only waits for people."""
    row: int | None = None
    """The parent's row that it runs for."""
    decisions: list[Decision] = []
    """The decisions that the sub-flow has not acknowledged. In its own signal, the one that it has just received."""
    usage: Usage = {}
    """What it had used when it was cancelled, and so could give no outcome."""


class State(Message):
    """Everything that a run carries when it continues as new, and that a retry starts from."""

    format: int = 1
    run: Run
    plan: list[Planned]
    tuning: Tuning | None = None
    input: Value
    rows: Value | None = None
    outer: dict[str, Value] = Field(default_factory=dict)
    """For steps written in place, what they see of the flow around them."""
    flow_state: Value | None = None
    """What templates see as `state`."""
    remembers: bool = False
    """The flow, or one that it runs, has `remember`."""
    output_reads: list[str] | None = None
    """What the flow's `output` needs; None if it has no `output`."""
    max_tokens: int | None = None
    timeout: float | None = None
    quick: list[str] = Field(default_factory=list)
    """The steps whose last call answered at once, and that may therefore be local activities."""
    began_on: str = ""
    """The worker that ran its first task, and that most likely runs its local activities."""
    steps: dict[str, StepState] = Field(default_factory=dict)
    units: dict[str, Progress] = Field(default_factory=dict)
    timers: dict[str, float] = Field(default_factory=dict)
    pending: dict[str, Pending] = Field(default_factory=dict)
    children: dict[str, Child] = Field(default_factory=dict)
    counter: int = 0
    usage: Usage = Field(default_factory=dict)
    usage_carried: bool = False
    """The usage came from an earlier execution, so it includes that of the calls which are found in the journal."""
    wrote: bool = False
    witness: str | None = None
    """The blob that the run synced last."""
    session_worker: str | None = None
    lost_workers: list[str] = Field(default_factory=list)

    def last_output(self) -> Value:
        """The output of the last step that ran, or if it failed, of the step that caught it."""
        for step in reversed(self.plan):
            if not step.catches and self.steps[step.id].status != "skipped":
                caught = (self.steps[each.id].output for each in self.plan if step.id in each.catches)
                return self.steps[step.id].output or next(filter(None, caught), Value())
        return Value()

    def failed_rows(self) -> tuple[int, Failure | None]:
        """How many rows failed, and the first error. A single write in doubt counts, although the flow has gone on."""
        total, first = 0, None
        for name, step in self.steps.items():
            rows = step.rows or Counts()
            if not step.recovered and (count := rows.failed - rows.rejected):
                total += count
                first = first or Failure(code=next(iter(rows.errors)), message=rows.first_error, step=name)
            elif not step.recovered and step.error and step.error.code == "outcome_unknown":
                total, first = total + 1, first or step.error
        return total, first

    def has_withheld(self) -> bool:
        return self.run.options.dry_run and any(step.preview and step.preview.withheld for step in self.steps.values())

    def scope(self, reads: list[str]) -> dict[str, Value]:
        """The values that templates name. A step that gave no output is null."""
        given = {"input": self.input, "rows": self.rows, "state": self.flow_state}
        found = {name: value for name in reads if (value := given.get(name))}
        own = (name for name in reads if name.startswith("steps.") and name[6:] in self.steps)
        return found | {name: self.steps[name[6:]].output or Value() for name in own} | self.outer

    def outcome(self, value: Value, error: Failure | None) -> Outcome:
        """What a sub-flow gives its parent."""
        steps = self.steps.values()
        failed = [step.rows for step in steps if step.rows and step.rows.failed and not step.recovered]
        lost = sum(failed, Counts()) if failed and not error else None
        return Outcome(
            value=value,
            error=error,
            partial=any(step.partial or (step.status == "failed" and not step.recovered) for step in steps),
            wrote=self.wrote,
            usage=self.usage,
            rows=lost and lost.model_copy(update={"failed_inside": lost.failed}),
            session_worker=self.session_worker,
            witness=self.witness,
        )


class Query(Message):
    """One of a step's fields, for an activity to evaluate."""

    run: Run
    step: str
    field: Literal["when", "route", "repeat"]
    scope: dict[str, Value] = {}
    output: Value = Field(default_factory=Value)
    collected: list[Value] = []


class Evaluated(Message):
    """What a condition, a route or a flow's output came to."""

    value: Value = Field(default_factory=Value)
    plain: Any = None
    """The value as the workflow can read it, and as its result shows it."""
    error: Failure | None = None
    stored: str | None = None
    """At a run's end, the blob of its last state."""
    notes: list[str] = []


class Round(Message):
    """What one round of `repeat` came to."""

    done: bool
    result: Value = Field(default_factory=Value)
    collected: Value | None = None
    """The table of what this round adds."""
    error: Failure | None = None


class Ending(Message):
    """A run's last state, to be stored, and what its output is made from."""

    state: State
    completed: bool


class Notice(Message):
    """A wait to announce, or its decision to record."""

    run: Run
    wait: Wait
    decision: Decision | None = None
    at: float = 0


class Alert(Message):
    """A run that is ending badly."""

    id: str
    flow: str
    first_run_id: str
    run: Run | None
    """None if it failed before its first step."""
    status: Status
    error: Failure
    """The run's, or else that of its first failed row."""
    failed_rows: int


class Event(Message):
    """An event that came as a signal."""

    journal: str
    name: str
    value: Any = None


class OverflowToSave(Message):
    """What the memo has no room for."""

    run: Run
    overflow: Overflow
