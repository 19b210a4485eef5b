"""What the workflow and a node type's activity say to each other."""

from typing import Any

from pydantic import Field

from chainstay.protocol.decisions import Decision
from chainstay.protocol.messages import Run, Value
from chainstay.protocol.record import Counts, Failure, Message, Preview, Usage, Wait

HEARTBEAT_SECONDS = 6.0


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
    age: float | None = None
    """Set if the batch only found the outcome in the journal: how many seconds ago it came about."""
    usage: Usage = Field(default_factory=dict)
    rows: Counts | None = None
    preview: Preview | None = None
    notes: list[str] = Field(default_factory=list)
    session_worker: str | None = None
    """Where a sub-flow left the run's sessions."""
    witness: str | None = None
    """The blob that a sub-flow synced last."""
    suspended: bool = False
    """The sub-flow has not ended. It stored its state, and is started again by its parent's next execution."""


class Job(Message):
    """A call that needs the workflow: a timer, a sub-flow, rounds or an agent's loop."""

    kind: str
    key: str = ""
    page: int = 0
    index: int = 0
    data: dict[str, Any] = Field(default_factory=dict)
    """What the kind needs. The workflow keeps its place here, so that it can continue as new."""
    scope: dict[str, Value] = Field(default_factory=dict)
    run: Run | None = None
    """Under a `once` key, the run as the job's own calls see it: with the journal that belongs to the key."""
    started: bool = False
    outcome: Outcome | None = None


class JournalMark(Message):
    """How much of a unit's journal is known to be on disk. History keeps it, so that a loss is noticed."""

    folder: str = ""
    lengths: dict[int, int] = Field(default_factory=dict)
    """For each page that is still open, how many segments it has."""
    done: int = 0
    """How many pages are finished."""
    newest: str | None = None
    """The blob that was synced last. A store that has been rolled back lacks it."""

    def merged(self, later: "JournalMark") -> "JournalMark":
        return later if later.newest else self


class Paused(Message):
    """The pause that holds a call."""

    connection: str
    write: bool


class Batch(Message):
    """One activity's work on a unit: the calls of a step, or of one round or turn of it.

    A single call is a table of one row.
    """

    run: Run
    step: str
    part: str | None = None
    """Run this part of the step, such as an agent's turn, in place of the step."""
    unit: str
    """Where in the journal its calls are recorded."""
    now: float
    scope: dict[str, Value] = Field(default_factory=dict)
    in_round: bool = False
    in_row: bool = False
    """It is inside the job of a table's row."""
    outer_rows: list[int] = Field(default_factory=list)
    """For a table inside inline jobs, the numbers of their rows, outermost first."""
    asks_as: str = ""
    """For a single call inside inline jobs, names the waits that their rows share, whichever journal each is in."""
    asked: int = 0
    """Goes into the ids of this batch's new waits, to tell them from those that a person may already have seen."""
    decisions: dict[str, Decision] = Field(default_factory=dict)
    finished: list[Job] = Field(default_factory=list)
    busy: list[str] = Field(default_factory=list)
    """The keys of the jobs that the workflow still has."""
    fail_unknown: bool = False
    tokens_left: int | None = None
    spent: Usage = Field(default_factory=dict)
    """What the workflow has already counted, from the `spent` of earlier batches."""
    mark: JournalMark = Field(default_factory=JournalMark)
    witness: str | None = None
    """The blob that the run synced last. No write is sent while the store lacks it."""
    session_worker: str | None = None
    """The worker that holds the run's own sessions, as `TASK_QUEUE#INSTANCE`."""
    lost_workers: list[str] = Field(default_factory=list)
    """The workers that once held the run's sessions and are gone."""


class BatchResult(Message):
    """What a batch came to. With nothing set, it asks for another batch.

    When a call failed, the activity fails too, and this is the failure's detail.
    """

    outcome: Outcome | None = None
    waits: list[Wait] = Field(default_factory=list)
    jobs: list[Job] = Field(default_factory=list)
    progress: dict[str, Any] | None = None
    """How far the step has come, for the record while no activity reports it."""
    spent: Usage = Field(default_factory=dict)
    """All that the step's message batches, or its rows that wait, have used so far. Its outcome leaves that out."""
    took_jobs: bool = False
    """The batch's `finished` jobs are in the journal, so the workflow can drop them."""
    wake_in: float = 0
    listening: bool = False
    """Calls wait for events, so the next batch is due when one comes, or else after `wake_in`."""
    retrying: Failure | None = None
    """The single call failed like this, and is due again after `wake_in`."""
    paused: Paused | None = None
    quick: bool | None = None
    """Whether the step's next call may be a local activity. None leaves that as it was."""
    needs_seconds: float | None = None
    """The call may take this long, which the activity's timeout did not allow for."""
    mark: JournalMark = Field(default_factory=JournalMark)
    session_worker: str | None = None
    """The worker that has been chosen to hold the run's sessions."""
    worker_left: bool = False
    """The worker that held them is gone or going."""
