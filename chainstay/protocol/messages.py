"""What the workflow and its activities say to each other, and the state that a run carries."""

from typing import Any, Literal

from pydantic import Field

from chainstay.protocol.decisions import Decision
from chainstay.protocol.record import Counts, Failure, Message, Preview, Record, StepRecord, Usage, Wait

BEGIN = "chainstay.begin"
EVALUATE = "chainstay.evaluate"
JUDGE_ROUND = "chainstay.judge_round"
GATHER_ROUNDS = "chainstay.gather_rounds"
LOG_DECISION = "chainstay.log_decision"
NOTIFY = "chainstay.notify"
FINISH = "chainstay.finish"
RELEASE = "chainstay.release"
LOAD_OUTPUT = "chainstay.load_output"
CHILD_WAITS = "chainstay.child_waits"

HEARTBEAT_SECONDS = 6.0


class Value(Message):
    """JSON, held inline when small and in the blob store when large."""

    data: Any = None
    blob: str | None = None
    tables: list[str] = []
    """The table handles inside it. Data that merely looks like a handle is not listed, and so stays data."""


class Options(Message):
    """How a run was asked for. Only a launch, which workflow input cannot forge, sets these."""

    approved_by: str | None = None
    dry_run: bool = False
    unknown: Literal["keep", "resend", "skip"] = "keep"
    """What a retry does with writes whose outcome is unknown."""
    depth: int = 0
    """How many flows it is inside."""
    quiet: bool = False
    """Start no notification, because this run is one."""
    host: dict[str, str] = {}
    """Where `chainstay run` found things, for the commands that carry it on."""


class Run(Message):
    id: str
    flow: str
    definition: str
    """The blob that holds the flow and its sub-flows as they were at the start."""
    journal: str
    root: str
    """The journal of the outermost run, whose feed and sessions its sub-flows share."""
    generation: int = 0
    """How often it has been retried."""
    started_at: str = ""
    scheduled_at: str | None = None
    options: Options = Field(default_factory=Options)


class Launch(Message):
    """A run prepared in the blob store. The workflow is given only its key."""

    run: Run
    input: Value = Field(default_factory=Value)
    rows: Value | None = None
    timeout: float | None = None
    tokens_left: int | None = None
    home: str | None = None


class Start(Message):
    """What the workflow was started with, none of it trusted yet."""

    flow: str
    input: Any = None
    launch: Any = None
    id: str
    first_run_id: str
    started_at: str
    scheduled_at: str | None = None


class Planned(Message):
    """A step as the workflow sees it."""

    id: str
    title: str
    activity: str
    instant: bool = False
    table: bool = False
    concurrency: int = 1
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

    def simply_follows(self, step: "Planned") -> bool:
        """Nothing that the workflow does comes between them."""
        between = step.delay_after or step.routes or self.delay_before or self.conditional or self.after or self.table
        return self.needs == [step.id] and not between

    def handles(self, step: str, code: str) -> bool:
        # Unless asked to, a fallback neither repeats a write nor goes round a refusal.
        wanted = code in self.codes if self.codes else code not in ("outcome_unknown", "denied", "blocked")
        return wanted and step in self.catches


class Outcome(Message):
    """How a step, or a piece of one, ended."""

    value: Value = Field(default_factory=Value)
    error: Failure | None = None
    halt: bool = False
    """The error is not one row's, so `continue_on_error` does not cover it."""
    skipped: bool = False
    partial: bool = False
    """Something inside it failed, which a retry would redo."""
    wrote: bool = False
    attempts: int = 0
    seconds: float = 0
    usage: Usage = {}
    rows: Counts | None = None
    preview: Preview | None = None
    notes: list[str] = []
    home: str | None = None
    """Where a sub-flow left the run's sessions."""


class Job(Message):
    """A call that needs the workflow: a timer, a sub-flow, rounds or an agent's loop."""

    kind: str
    key: str = ""
    page: int = 0
    index: int = 0
    data: dict[str, Any] = {}
    """What the kind needs. The workflow keeps its place here, so that it can continue as new."""
    scope: dict[str, Value] = {}
    started: bool = False
    outcome: Outcome | None = None


class Batch(Message):
    """One pass over the calls of a step. A single call is a batch of one."""

    run: Run
    step: str
    part: str | None = None
    """Run this part of the step, such as an agent's turn, in place of the step."""
    unit: str
    """Where in the journal its calls are recorded."""
    number: int
    """Grows with every batch of a run, so that a later batch's entries win."""
    now: float
    scope: dict[str, Value] = {}
    in_round: bool = False
    asked: int = 0
    """Tells its new waits from those that a person may already have seen."""
    decisions: dict[str, Decision] = {}
    finished: list[Job] = []
    busy: list[str] = []
    """The keys of the jobs that the workflow still has."""
    fail_unknown: bool = False
    tokens_left: int | None = None
    then: dict[str, dict[str, Value]] = {}
    """Steps that simply follow this one, with their scopes, for a local activity to go on with while they are quick."""
    home: str | None = None
    """The worker that holds the run's own sessions, as `TASK_QUEUE#INSTANCE`."""
    lost_homes: list[str] = []
    """Those that held them and are gone."""


class Report(Message):
    """What a batch came to. With nothing set, it asks for another batch."""

    outcome: Outcome | None = None
    then: dict[str, Outcome] = {}
    waits: list[Wait] = []
    jobs: list[Job] = []
    wake_in: float = 0
    home: str | None = None
    """The worker offers to hold the run's sessions."""
    declined: bool = False
    """The batch was not looked at."""
    leaving: bool = False
    """The worker that held them is gone or going."""


class Query(Message):
    """One of a step's fields, for an activity to evaluate."""

    run: Run
    step: str
    field: Literal["when", "route", "repeat"]
    scope: dict[str, Value] = {}
    output: Value = Field(default_factory=Value)
    collected: list[Value] = []


class Round(Message):
    done: bool
    result: Value = Field(default_factory=Value)
    collected: Value | None = None
    """The table of what this round adds."""
    error: Failure | None = None


class StepState(StepRecord):
    output: Value | None = None
    labels: list[str] = []
    ended: bool = False
    open: bool = False
    """The steps after it may run."""
    recovered: bool = False
    partial: bool = False
    started: float | None = None


class Progress(Message):
    """How far one unit of calls has come."""

    asked: int = 0
    decisions: dict[str, Decision] = {}
    jobs: list[Job] = []
    outcome: Outcome | None = None


class Pending(Message):
    wait: Wait
    since: float
    announced: bool = False
    decision: Decision | None = None


class State(Message):
    """Everything that a run carries when it continues as new, and that a retry starts from."""

    run: Run
    plan: list[Planned]
    input: Value
    rows: Value | None = None
    output_reads: list[str] | None = None
    """What the flow's `output` needs; None if it has no `output`."""
    max_tokens: int | None = None
    steps: dict[str, StepState] = {}
    units: dict[str, Progress] = {}
    timers: dict[str, float] = {}
    pending: dict[str, Pending] = {}
    counter: int = 0
    usage: Usage = {}
    wrote: bool = False
    home: str | None = None
    lost_homes: list[str] = []
    timeout: float | None = None

    def last_output(self) -> Value:
        """That of the last step that ran, or if it failed, of what caught it."""
        for step in reversed(self.plan):
            if not step.catches and self.steps[step.id].status != "skipped":
                caught = (self.steps[each.id].output for each in self.plan if step.id in each.catches)
                return self.steps[step.id].output or next(filter(None, caught), Value())
        return Value()

    def has_withheld(self) -> bool:
        return self.run.options.dry_run and any(step.preview and step.preview.withheld for step in self.steps.values())

    def scope(self, reads: list[str]) -> dict[str, Value]:
        """The values that templates name. A step that gave no output is null."""
        given = {"input": self.input, "rows": self.rows}
        found = {name: value for name in reads if (value := given.get(name))}
        steps = {name: self.steps[name[6:]].output or Value() for name in reads if name.startswith("steps.")}
        return found | steps


class Ending(Message):
    """A run's last state, to be stored, and what its output is made from."""

    state: State
    completed: bool


class Result(Message):
    value: Value = Field(default_factory=Value)
    plain: Any = None
    """The value as the workflow's result shows it."""
    error: Failure | None = None


class Header(Message):
    """The memo: a record without its steps, and the handles that looking at the run needs."""

    record: Record
    run: Run | None = None
    output: Value | None = None


class ChildWaits(Message):
    """A sub-flow tells its parent what it waits for."""

    run: str
    waits: list[Wait]
    idle: bool


class Notice(Message):
    """A wait to announce, or its decision to log."""

    run: Run
    wait: Wait
    decision: Decision | None = None
    at: float = 0
