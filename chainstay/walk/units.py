"""A unit of calls, and whoever drives one to its outcome."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol

from chainstay.protocol import names
from chainstay.protocol.batch import Job, Outcome
from chainstay.protocol.messages import Run, Value
from chainstay.protocol.state import Planned
from chainstay.walk.flow_run import FlowRun


@dataclass(frozen=True)
class Unit:
    """The calls of a step, or of one round or turn of it."""

    step: Planned
    key: str
    """Its place in the state."""
    scope: dict[str, Value] = field(default_factory=dict)
    part: str | None = None
    activity: str | None = None
    """By default the step's."""
    summary: str | None = None
    in_round: bool = False
    row: int | None = None
    """The number of the row whose job it is in."""
    run: Run | None = None
    """Set inside a job that has a `once` key, whose calls go in the key's journal."""
    shared_from: int = 0
    """There, the units are named by this much less of their key, which differs from run to run."""

    @property
    def journal_name(self) -> str:
        return f"once{self.key[self.shared_from :]}" if self.run else self.key

    @property
    def is_table(self) -> bool:
        return self.step.table and not (self.part or self.in_round)

    @property
    def starts_rounds(self) -> bool:
        return self.step.repeats and not (self.part or self.in_round)

    @property
    def activity_name(self) -> str:
        return names.REPEAT if self.starts_rounds else self.activity or self.step.activity


class Driver(Protocol):
    """Makes the calls of one run's units."""

    @property
    def run(self) -> FlowRun: ...

    async def settle(self, unit: Unit) -> Outcome:
        """Gives the same outcome again, with no call, until the unit is forgotten."""


JobRunner = Callable[[Driver, Unit, Job], Awaitable[Outcome]]
