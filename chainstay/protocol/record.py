"""A run's record, as `--json` and the `status` query give it."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

Usage = dict[str, int]
"""Counts of tokens. Until it reaches a record it also holds `COST` and `PRICED`, which add up in the same way."""
COST = "nanodollars"
PRICED = "priced"
"""How many of the tokens `COST` covers."""
NANO = 1_000_000_000
Status = Literal["running", "waiting", "completed", "failed", "cancelled"]
StepStatus = Literal["pending", "running", "waiting", "completed", "failed", "skipped", "cancelled"]
WaitKind = Literal["approval", "outcome_unknown", "question", "login"]

RUN_MEMO = "chainstay"
STEP_MEMO = "chainstay.step."
WITNESS_MEMO = "chainstay.witness"
"""Names the blob that the run synced last, so that a retry notices a store that has been rolled back."""
PAUSED_MEMO = "chainstay.paused"
"""Is there while a pause holds the run, so that `unpause` finds it."""


class Message(BaseModel):
    """Something kept in history or in the blob store. Fields may be added, with a default, but never changed."""

    model_config = ConfigDict(defer_build=True)


class Failure(Message):
    """Why a call, a step or a run failed."""

    code: str
    message: str
    step: str = ""
    details: dict[str, Any] | None = None


class InnerTable(Message):
    """Where the calls of a table inside one row's inline job are recorded."""

    journal: str
    generation: int
    unit: str
    flow: str
    step: str


class Wait(Message):
    """Something that only a person can settle."""

    id: str
    kind: WaitKind
    step: str
    message: str
    count: int = 1
    """How many calls it covers."""
    calls: list[dict[str, Any]] = []
    """The first few of them."""
    rows: list[tuple[int, int]] = []
    """The first and last number of each stretch of rows that it covers. Empty if it has no rows, or too many."""
    follows: str | None = None
    """The wait that had these rows too, before a decision took some of the others. Its deadline still applies."""
    answer_schema: dict[str, Any] | None = None
    edit: dict[str, dict[str, Any]] | None = None
    """Set when an `approval` step asks about each row: the columns that may be corrected, with their schemas."""
    deadline: float | None = None
    """Seconds from the start of the wait until it is denied."""
    notify: str | None = None
    strict: bool = False
    """`--yes` does not settle it."""
    table: InnerTable | None = None
    """Set if its rows are not those of `step`, but of a table inside one of them."""
    run: str = ""
    """The workflow that waits: the run itself, or one of its sub-flows."""


class Counts(Message):
    """How a table's rows ended."""

    succeeded: int = 0
    failed: int = 0
    skipped: int = 0
    dropped: int = 0
    """How many of the skipped rows did not match `keep`, and left the table."""
    remembered: int = 0
    """How many of the successes came from `once`, with no call."""
    rejected: int = 0
    """How many of the failures are rows that a person has rejected in an `approval` step. Nothing went wrong there."""
    failed_inside: int = 0
    """How many of the failures are rows of sub-flows that went on without them."""
    errors: dict[str, int] = Field(default_factory=dict)
    """Failed rows by error code."""
    first_error: str = ""

    def __add__(self, other: "Counts") -> "Counts":
        numbers = ("succeeded", "failed", "skipped", "dropped", "remembered", "rejected", "failed_inside")
        return Counts(
            **{name: getattr(self, name) + getattr(other, name) for name in numbers},
            errors=add_counts(self.errors, other.errors),
            first_error=self.first_error or other.first_error,
        )


class Preview(Message):
    """What the check before the first call found."""

    rows: int = 0
    calls: int = 0
    withheld: int = 0
    """The calls that a dry run did not send."""
    invalid: int = 0
    problems: list[str] = Field(default_factory=list)
    left_out: dict[str, int] = Field(default_factory=dict)
    """Optional arguments left out for empty cells, and how often."""
    samples: list[dict[str, Any]] = Field(default_factory=list)


def _tokens_are_not_free(record: Any) -> Any:
    """A record from before there were prices has tokens and no cost."""
    if not record.cost_usd and total_tokens(record.usage):
        record.cost_usd = None
    return record


class StepRecord(Message):
    """How far one step has come."""

    status: StepStatus = "pending"
    name: str = ""
    position: int = 0
    attempts: int = 0
    started: float | None = None
    """In seconds since 1970."""
    seconds: float = 0
    error: Failure | None = None
    rows: Counts | None = None
    usage: Usage = Field(default_factory=dict)
    cost_usd: float | None = 0.0
    """At list prices. None if a model's price is not known."""
    notes: list[str] = Field(default_factory=list)
    preview: Preview | None = None
    progress: dict[str, Any] | None = None
    """The latest heartbeat of a step under way."""

    _priced = model_validator(mode="after")(_tokens_are_not_free)


class Record(Message):
    """A run, as people and scripts see it."""

    id: str
    flow: str
    status: Status = "running"
    output: Any = None
    error: Failure | None = None
    steps: dict[str, StepRecord] = {}
    waiting: list[Wait] = []
    held: str | None = None
    """Why it cannot go on for now, such as an outage of the blob store."""
    notes: list[str] = []
    """Remarks on the run as a whole, such as that its alert failed."""
    usage: Usage = {}
    cost_usd: float | None = 0.0
    """At list prices. None if a model's price is not known."""
    started_at: str = ""
    ended_at: str | None = None

    _priced = model_validator(mode="after")(_tokens_are_not_free)

    def doubts(self) -> int:
        """How many writes ended with an unknown outcome."""
        return sum(
            step.rows.errors.get("outcome_unknown", 0)
            if step.rows
            else bool(step.error and step.error.code == "outcome_unknown")
            for step in self.steps.values()
        )


def add_counts(first: dict[str, int], second: dict[str, int]) -> dict[str, int]:
    return {key: first.get(key, 0) + second.get(key, 0) for key in {**first, **second}}


def total_tokens(usage: Usage) -> int:
    return sum(count for name, count in usage.items() if name.endswith("_tokens"))


def usage_and_cost(usage: Usage) -> dict[str, Any]:
    """The fields `usage` and `cost_usd`, as a record or an output shows them."""
    return {
        "usage": {name: count for name, count in usage.items() if name not in (COST, PRICED)},
        "cost_usd": usage.get(COST, 0) / NANO if usage.get(PRICED, 0) >= total_tokens(usage) else None,
    }
