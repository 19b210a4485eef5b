"""The steps inside a table's jobs. All rows share one context and one call pipeline for each."""

from collections.abc import Callable
from dataclasses import dataclass

from chainstay.engine import waits
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call import Prepare
from chainstay.engine.call_pipeline import CallPipeline
from chainstay.engine.carry_over import Carrier
from chainstay.engine.definitions import RecordedFlow
from chainstay.json_values import digest, dumps
from chainstay.protocol.batch import Batch, JournalMark
from chainstay.protocol.messages import Run, Value
from chainstay.protocol.state import Planned
from chainstay.storage.journal import Journal
from chainstay.walk.units import Unit

MakePipeline = Callable[[BatchContext, Prepare], CallPipeline]


@dataclass(slots=True)
class InnerStep:
    """One step, round or part of an agent, for every row."""

    shared: BatchContext
    pipeline: CallPipeline
    carrier: Carrier


@dataclass
class InnerSteps:
    """The steps of one flow, as the jobs of `outer`'s step run them."""

    outer: BatchContext
    run: Run
    recorded: RecordedFlow
    plan: list[Planned]
    journal: Journal
    make_pipeline: MakePipeline
    sees_large_values: bool = False

    def __post_init__(self) -> None:
        self._steps: dict[tuple[str, str | None, bool], InnerStep] = {}

    def of(self, unit: Unit) -> InnerStep:
        """For a single call. Its rows share their waits, since those are named by the batch."""
        name = (unit.step.id, unit.part, unit.in_round)
        if name not in self._steps:
            batch = self._batch(unit, f"{self.outer.batch.unit}/{name}")
            batch.asks_as = digest(dumps([waits.place_of(self.outer.batch), name]))
            self._steps[name] = self._step(
                unit, BatchContext(self.outer.runtime, batch, self.recorded, self.outer, self.journal)
            )
        return self._steps[name]

    def table(self, unit: Unit, name: str, index: int, mark: JournalMark) -> InnerStep:
        """For one row's table, which has a journal of its own."""
        batch = self._batch(unit, name)
        batch.asks_as, batch.outer_rows = "", [*batch.outer_rows, index + 1]
        batch.mark, batch.witness = mark, self.journal.mark.newest
        batch.scope = {"generation": Value(data=self.run.generation)}  # So a retry does not match rows by position.
        return self._step(unit, BatchContext(self.outer.runtime, batch, self.recorded, self.outer))

    def reopen(self) -> None:
        self.outer.top.inside |= {step.shared for step in self._steps.values()}

    def close(self) -> None:
        self.outer.top.inside -= {step.shared for step in self._steps.values()}

    def _batch(self, unit: Unit, name: str) -> Batch:
        own = {"step": unit.step.id, "part": unit.part, "in_round": unit.in_round, "unit": name, "run": self.run}
        within = {"in_row": True, "fail_unknown": unit.step.fail_unknown, "scope": {}, "finished": [], "busy": []}
        return self.outer.batch.model_copy(update=own | within | {"spent": {}})

    def _step(self, unit: Unit, shared: BatchContext) -> InnerStep:
        prepare = shared.runtime.prepare_of(unit.activity_name, shared.step)
        shared.top.inside.add(shared)
        return InnerStep(shared, self.make_pipeline(shared, prepare), Carrier(shared))
