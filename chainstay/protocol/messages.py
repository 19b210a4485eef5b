"""What identifies a run, what starts it, and what its memo holds."""

from typing import Any, Literal

from pydantic import Field

from chainstay.json_values import digest
from chainstay.protocol.record import Message, Record, StepRecord, Wait

FORMAT = 2
"""The version of the histories that this release writes."""


class Value(Message):
    """JSON, held inline when small and in the blob store when large."""

    data: Any = None
    blob: str | None = None
    tables: list[str] = Field(default_factory=list)
    """The table handles inside it. Data that merely looks like a handle is not listed, and so stays data."""
    weight: int = 0
    """For a large one, roughly the memory that it takes."""

    @property
    def is_large(self) -> bool:
        """Some of it is in the blob store."""
        return bool(self.blob or self.tables)


class Options(Message):
    """How a run was asked for. Only a launch, which workflow input cannot forge, sets these."""

    approved_by: str | None = None
    dry_run: bool = False
    unknown: Literal["keep", "resend", "skip"] = "keep"
    """What a retry does with writes whose outcome is unknown."""
    reloaded: bool = False
    """This retry took the flow from its file again, so it reads its table files again too."""
    redo_from: str | None = None
    """This retry makes that step and those after it afresh, or with `*` every step. Their writes still stand."""
    depth: int = 0
    """How many flows it is inside."""
    in_row: bool = False
    """It is a sub-flow for one row of a table, or is inside one."""
    quiet: bool = False
    """Start no notification, because this run is one, or an alert."""
    webhook: str | None = None
    """Set if a webhook started it: a digest of the input that it gave."""
    sample: tuple[int, int] | None = None
    """For a flow that prompts Claude, how many rows `--limit` took, and how many there were."""
    host: dict[str, str] = {}
    """Where `chainstay run` found things, for the commands that carry it on."""


class Cap(Message):
    """The `max_cost` of a run or of one sub-flow of it."""

    flow: str
    dollars: float
    folder: str
    """Where its spending is stored."""
    generation: int

    def as_details(self) -> dict[str, Any]:
        """Marks the failure of a call that the cap has stopped."""
        return {"cap": self.folder}


class Run(Message):
    """A run's identity, and where its data is in the blob store."""

    id: str
    flow: str
    definition: str
    """The blob that holds the flow and its sub-flows as they were at the start."""
    journal: str
    """The folder that holds its calls and values."""
    root: str
    """The journal of the outermost run, whose live output and sessions its sub-flows share."""
    shared: str | None = None
    """Set inside a sub-flow or agent that has a `once` key: the folder that every run with that key carries on in."""
    inboxes: list[str] = []
    """The journals whose events it sees: its own, and those of the runs that it is a sub-flow of."""
    callback_url: str | None = None
    """Set if its flow uses it."""
    generation: int = 0
    """How often it has been retried."""
    started_at: str = ""
    scheduled_at: str | None = None
    options: Options = Field(default_factory=Options)
    caps: list[Cap] = []
    """Its own `max_cost` and those of the runs around it, innermost first."""

    def is_stopped_by(self, details: dict[str, Any] | None) -> bool:
        """Whether a failure is that of one of its caps, which no flow may go on from."""
        return any(details == cap.as_details() for cap in self.caps)

    def take_cap(self, dollars: float | None) -> None:
        """Sets its own `max_cost`, in place of that of an earlier generation."""
        folder = f"{self.root}/spending/{digest(self.journal.encode())[:20]}"
        own = [Cap(flow=self.flow, dollars=dollars, folder=folder, generation=self.generation)] if dollars else []
        self.caps = [*own, *(cap for cap in self.caps if cap.folder != folder)]


class Launch(Message):
    """A run prepared in the blob store. The workflow is given only its key."""

    run: Run
    input: Value = Field(default_factory=Value)
    rows: Value | None = None
    outer: dict[str, Value] = {}
    """For steps written in place, what they see of the flow around them."""
    timeout: float | None = None
    tokens_left: int | None = None
    session_worker: str | None = None


class Start(Message):
    """What the workflow was started with, none of it trusted yet."""

    flow: str
    input: Any = None
    launch: Any = None
    id: str
    first_run_id: str
    """Temporal's id for the execution as it was first started. A reset leaves it the same."""
    started_at: str
    scheduled_at: str | None = None


class Header(Message):
    """The memo's main entry: a record without its steps, and the handles that looking at the run needs."""

    record: Record
    run: Run | None = None
    output: Value | None = None
    format: int = 1
    overflow: str | None = None
    """The blob that holds what did not fit in the memo."""
    waits_cut: bool = False
    """The record's waits are shortened, and the overflow has them whole."""


class Overflow(Message):
    """Step records and waits that were moved from the memo to the blob store."""

    steps: dict[str, StepRecord] = {}
    waiting: list[Wait] = []
    previous: str | None = None
    """The overflow before this one, which has the other steps."""


def launch_key(journal: str, generation: int) -> str:
    return f"{journal}/launch-{generation}"


def state_key(journal: str, generation: int) -> str:
    return f"{journal}/state-{generation}"


def resume_key(journal: str, generation: int) -> str:
    """Holds the state that the run's next execution starts from, in place of a first one."""
    return f"{journal}/resume-{generation}"
