"""What the journal holds about one call."""

from typing import Any, Literal, Required, TypedDict

EntryState = Literal[
    "new",
    "listening",
    "sending",
    "working",
    "confirming",
    "job",
    "asked",
    "doubt",
    "question",
    "ok",
    "failed",
    "skipped",
]
SETTLED = ("ok", "failed", "skipped")
ANY_TIME = 1e15
"""The `lands_by` of a write that may have become a task."""


class Doubt(TypedDict):
    """Why a write's outcome is unknown, kept while `confirm` looks for it."""

    code: str
    message: str
    crashed: bool
    """No worker saw the attempt end, as opposed to seeing it fail."""
    looks: int
    """How often looking has failed."""


class Setback(TypedDict):
    """An attempt that failed, and was not the last."""

    attempt: int
    at: float
    seconds: float
    code: str
    message: str


class Entry(TypedDict, total=False):
    """The latest that is known of one call. A plain dict, since there are millions."""

    i: Required[int]
    """Its row's index."""
    state: Required[EntryState]
    key: str
    """Names the call through every attempt and retry. Templates see it as `run.call_key`."""
    digest: str
    """The digest of the call's request."""
    request: dict[str, Any]
    write: bool
    unsafe: bool
    """A write that must not be sent twice."""
    job: bool
    resumable: bool
    """A job that can be run again with other inputs, because each write inside it is recognised."""
    shared: tuple[str, int]
    """For a job under a `once` key, the journal and generation of its own calls."""
    inline: bool
    """The job runs inside its table's activity."""
    earlier: list[tuple[int, int, int]]
    """For such a job, the generation, page and index under which each earlier attempt has the entries of its calls."""
    unit: str
    """Set for a call inside such a job: the path of jobs and steps that leads to it. `i` is then the job's row."""
    of: tuple[str, str]
    """For a call inside an inline job, its flow and step."""
    table: dict[str, Any]
    """For a table inside such a job, its journal's `mark` or in the end its `outcome`, and any `doubt`."""
    asleep: bool
    """Such a job is `due` for a timer, and not because a call of its is backing off."""
    holds_doubt: bool
    """Such a job is parked with a write that has no answer."""
    place: dict[str, Any]
    """The round that such a job has come to."""
    attempts: int
    setbacks: list[Setback]
    """The last few attempts after which it was tried again."""
    due: float
    at: float
    seconds: float
    lands_by: float
    """When a write that got no answer can no longer take effect."""
    event: str
    """The name of the event that a `wait_for` is waiting for."""
    deadline: float | None
    task: dict[str, Any]
    """What finds the task that a server runs the call as, until its outcome is known."""
    doubt: Doubt
    confirmed: bool
    """The write's answer was lost, and `confirm` found that it had been made."""
    wait: str
    ask: dict[str, Any]
    decision: dict[str, Any]
    rejected: str
    """An `approval` step was told no for this row, in these words. The call has succeeded, and the row is marked."""
    resend: bool
    """A person or `confirm` has said that a write in doubt is to be sent again."""
    approved: str
    """The digest of the request that was approved."""
    resume: dict[str, Any]
    answer: dict[str, Any]
    once: str
    """The blob of its `once` key."""
    remembered: bool
    """`once` supplied the value."""
    value: Any
    rest: list[Any]
    """The parts of a row's answer that `value` lacks."""
    apart: str
    """The blob that holds a row's `value` and `rest`, where they are large. `large_rows.whole` brings them back."""
    stored: bool
    """Its value is the handle of a table."""
    notations: list[Any]
    """How the ambiguous cells in a row's `value`, such as `1.250`, are to be read."""
    output: dict[str, Any]
    """The whole answer as a packed value, where `value` lacks some of it and the call will not be made again."""
    error: dict[str, Any]
    ran: bool
    """The write happened, although the step could not use its result."""
    covered: bool
    """Under `first_only`, the outcome is that of another row's call."""
    dropped: bool
    """It did not match `keep`, and so leaves the table."""
    chunk: tuple[str, int]
    """Under `rows_per_call`, the name of the call that it was sent in, and how many rows that had."""
    undealt: int
    """Its place in that chunk, if it was given the whole answer."""
    partial: bool
    """Something inside the job failed."""
    inner_rows: dict[str, Any]
    """The counts of the rows that failed inside a sub-flow."""
    withheld: bool
    """A dry run did not send it."""
    usage: dict[str, int]
    before: "Entry"
    """Its outcome before a retry, which stands unless the call would now differ."""
    edited: bool
    """Its step has been edited since it was made."""
    kept: bool
    """A retry took the outcome over, and made no call."""
    differs: bool
    """It was kept, although the call would now differ."""
    torn: bool
    """A blob of the journal that may have said more about this call cannot be read."""
