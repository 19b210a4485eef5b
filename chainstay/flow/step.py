"""What every step has, and what every step that calls something has."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, SerializeAsAny, model_validator

from chainstay import limits
from chainstay.errors import Code
from chainstay.flow.connection import Connection
from chainstay.flow.fields import Condition, Duration, Names, Spec, Text

Effect = Literal["none", "tools", "any"]
TABLE_OUTPUTS = ("rows", "succeeded", "failed", "skipped", "remembered")
"""The keys of the output of a step with `for_each`."""
_ROW_FIELDS = {
    *("concurrency", "where", "keep", "rows_per_call"),
    *("mode", "into", "overwrite", "first_only", "include_failed"),
}


class Retry(Spec):
    """How a call that may pass next time is tried again."""

    attempts: int = Field(default=3, ge=1)
    """Attempts in all."""
    initial_interval: Duration = 1
    """The wait after the first."""
    backoff: float = Field(default=2, ge=1, le=100)
    """How much each wait grows."""
    max_interval: Duration = 60
    """The longest wait, unless the server asks for more."""
    tool_errors: bool = False
    """Also try again when the tool answers with an error, even if it is a write."""

    def interval(self, attempts: int) -> float:
        return min(self.initial_interval * self.backoff ** min(attempts - 1, 100), self.max_interval)


class Repeat(Spec):
    """Polling or paging. The step's templates see `previous`, the last result."""

    until: Condition
    """Sees `result`, and `output` for the step's whole output."""
    every: Duration = 0
    """The wait between rounds."""
    max: int = Field(default=100, ge=1, le=limits.ROUNDS)
    """Reaching this many rounds fails the step."""
    collect: str | None = None
    """A dot path in each result whose lists are gathered into `rows`."""


class Step(Spec):
    """The fields of every step."""

    activity: ClassVar[str]
    """The name of its Temporal activity."""
    effect: ClassVar[Effect] = "any"
    """What it may change outside the run: nothing, whatever its MCP tools do, or anything."""
    faked: ClassVar[bool] = False
    """`FlowTester` gives its output in place of making its call."""
    reads_files: ClassVar[bool] = False
    """Its answer depends on a file, so `retry --reload` asks again."""
    default_timeout: ClassVar[float | None] = None
    """The seconds that one call may take, if neither the step nor its connection says."""
    outputs: ClassVar[tuple[str, ...] | None] = None
    """The keys of one call's output, to which `check` holds the templates that read it. None if they are not known."""
    instant: ClassVar[bool] = False
    """It only computes, so it always runs as a local activity."""
    spends_tokens: ClassVar[bool] = False
    """Its output has `usage`, which counts towards the run's."""
    verbatim: ClassVar[tuple[str, ...]] = ()
    """Own fields that are never templates."""
    standalone: ClassVar[tuple[str, ...]] = ()
    """The fields that workflow input may give when the type is started alone. With none, it cannot be."""

    id: str = Field(pattern=r"^\w[\w-]*$", max_length=100)
    """Letters, digits, `_` and `-`. Later steps read its output as `steps.ID`."""
    type: str
    """The node type."""
    name: Text | None = None
    """Shown in progress and in Temporal's UI."""
    needs: Names | None = None
    """The steps to wait for; by default the one above."""
    after: dict[str, list[Text] | Text] = {}
    """Labelled edges, as step: label(s). The step waits for them all, and runs if any gave its label."""
    route: Any = None
    """The label(s) it gives, seeing `result`. By default `success`; `failure` when it continues on an error."""
    when: Condition = True
    """When false the step is skipped, and its output is null."""
    timeout: Duration | None = Field(default=None, gt=0)
    """Of one attempt at one call."""
    delay_before: Duration = 0
    """A wait before the step."""
    delay_after: Duration = 0
    """A wait after it."""
    retry: Retry = Retry()
    """Attempts and waits."""
    continue_on_error: bool = False
    """A failure becomes the output `{error}`, or with `for_each` a marked row."""
    catches: Names = []
    """Run only when one of these steps fails, seeing `error`."""
    codes: list[Code] = []
    """The error codes it catches; by default all but `outcome_unknown`, `denied` and `blocked`."""
    recover: bool = False
    """Its output stands in for the failed step's, and the chain goes on."""

    @model_validator(mode="after")
    def _catcher_fields(self) -> Self:
        if not self.catches and (self.codes or self.recover):
            raise ValueError("`codes` and `recover` belong on a step that has `catches`")
        if self.catches and (self.needs or self.after):
            raise ValueError("a step that has `catches` stands outside the order, so it takes no `needs` or `after`")
        return self

    @property
    def is_table(self) -> bool:
        """It makes a call for each row."""
        return False

    def output_keys(self) -> tuple[str, ...] | None:
        """The keys of the step's output when it succeeds, or None if only a run can tell."""
        return self.outputs

    def activity_name(self) -> str:
        return self.activity

    def may_write(self) -> bool:
        return self.effect != "none"

    def target(self) -> str:
        """What it calls, as written. History shows it, and a step that is renamed is recognised by it."""
        return ""

    def time_limit(self) -> float | None:
        """The seconds that one attempt may take, unless that is its connection's to say."""
        return self.timeout or self.default_timeout

    def value(self, output: Any) -> Any:
        """The part of its output that `select`, `repeat` and rows work on."""
        return output["result"]

    def rest(self, output: Any) -> list[Any]:
        """The parts of an answer that its value lacks, which a row keeps in a column of their own."""
        return []

    def with_value(self, output: Any, value: Any) -> Any:
        return {**output, "result": value}

    def templates(self) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
        """Each field that may hold templates: its name, its value, and the names it sees beyond the run's."""
        yield "when", self.when, ()
        yield "route", self.route, ("result", "output")
        own = type(self).model_fields.keys() - CallStep.model_fields.keys() - set(self.verbatim)
        for name, value in self.model_dump(include=own, exclude_unset=True).items():
            yield name, value, self.call_names()

    def call_names(self) -> tuple[str, ...]:
        return ()

    def connections_used(self) -> list[str | Connection]:
        return []

    def flows_used(self) -> list[str]:
        return []

    def inner_steps(self) -> "list[Step]":
        """The steps that are written in it."""
        return []

    def part(self, name: str) -> "Step":
        """The step that runs one named part of this one, such as an agent's turn or tool."""
        raise KeyError(name)


class CallStep(Step):
    """The further fields of a step that calls something."""

    refused: ClassVar[tuple[str, ...]] = ()
    """Those of these fields that have no meaning for the type."""

    for_each: str | list[Any] | None = None
    """A table or list. The step runs once for each item, seen as `row`."""
    concurrency: int = Field(default=8, ge=1, le=limits.CONCURRENCY)
    """Calls in flight."""
    where: Condition = True
    """Rows that do not match are kept, uncalled, and counted as skipped."""
    keep: Condition = True
    """Like `where`, but rows that do not match leave the table."""
    rows_per_call: int | None = Field(default=None, ge=1, le=limits.CHUNK_ROWS)
    """One call for up to this many rows, seen as `chunk`. A list as long as the chunk is dealt out to its rows."""
    select: str | None = None
    """A dot path into the call's value."""
    mode: Literal["merge", "replace", "append"] = "merge"
    """How values join the table. Under `replace` and `append` a list becomes rows."""
    into: str | None = None
    """Merge the value as this one column."""
    overwrite: bool | Names = False
    """`true`, or a list of columns: `merge` replaces those filled cells instead of adding a column for the value."""
    first_only: bool = False
    """Make one call, with the first row as `row`, and map it onto the whole table."""
    once: str | None = None
    """A key. A call whose key has succeeded before, in any run of this step against this system, is not made again."""
    fail_when: Condition | None = None
    """Sees `result` and `text`. When true, the call failed with `tool_error` and had no effect."""
    include_failed: bool = False
    """Call rows that failed in an earlier step too."""
    repeat: Repeat | None = None
    """Poll or page."""

    @model_validator(mode="after")
    def _row_fields(self) -> Self:
        for name in sorted(self.model_fields_set.intersection(self.refused)):
            raise ValueError(f"a step of the type `{self.type}` takes no `{name}`")
        stray = self.model_fields_set & _ROW_FIELDS
        if stray and self.for_each is None:
            raise ValueError(f"`{min(stray)}` has no effect without `for_each`")
        if self.rows_per_call and (other := "first_only" * self.first_only or "repeat" * bool(self.repeat)):
            raise ValueError(f"`rows_per_call` cannot be used with `{other}`")
        if "overwrite" in stray and self.mode != "merge":
            raise ValueError(f"`overwrite` has no effect under `mode: {self.mode}`")
        return self

    @property
    def is_table(self) -> bool:
        return self.for_each is not None

    def output_keys(self) -> tuple[str, ...] | None:
        if self.is_table:
            return TABLE_OUTPUTS
        return (*self.outputs, "rows") if self.outputs and self.repeat else self.outputs

    def templates(self) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
        yield from super().templates()
        row = ("row",) if self.is_table else ()
        yield "for_each", self.for_each, ()
        yield "where", self.where, row
        yield "keep", self.keep, row
        yield "once", self.once, row
        yield "fail_when", self.fail_when, (*row, *self.call_names(), "result", "text")
        if self.repeat:
            yield "repeat", {"until": self.repeat.until}, (*self.call_names(), "result", "output")

    def call_names(self) -> tuple[str, ...]:
        rows = [] if self.for_each is None else ["chunk" if self.rows_per_call else "row"]
        return (*rows, *(["previous"] if self.repeat else []))


class HasSteps(CallStep):
    """A step that may have steps written in it."""

    steps: list[SerializeAsAny[Step]] | None = Field(default=None, min_length=1)
    """Steps written in place. They see `row` and the outer steps that have ended."""
    output: Any = None
    """With `steps`, its `result`; by default the output of the last of them that ran."""

    def inner_steps(self) -> list[Step]:
        return self.steps or []

    def connections_used(self) -> list[str | Connection]:
        return [each for step in self.inner_steps() for each in step.connections_used()]
