"""Whether a job, such as a row's sub-flow, runs inside its table's activity (inline) or in the workflow.

A job that has written never moves, since its calls are recorded differently in each place.
"""

from functools import cached_property

from chainstay.engine.batch_context import BatchContext
from chainstay.engine.definitions import RecordedFlow
from chainstay.errors import ChainstayError
from chainstay.flow.step import CallStep, Step
from chainstay.nodes.base.claude_step import ClaudeStep
from chainstay.nodes.wait import Wait
from chainstay.nodes.wait_for import WaitFor
from chainstay.storage.entries import Entry
from chainstay.storage.once_keys import KeyRecord

_MOVED = (
    "Its sub-flow or agent has written, and would now run in another way, which might repeat that write. That follows "
    "from adding or removing the step's `for_each` or `repeat`, or inside it `remember`, `state`, `run.callback_url`, "
    "`max_cost`, `max_total_tokens` or `via: batch`. Put it back as it was. If it wrote under a `once` key outside "
    "a loop, finish it there."
)


class Placement:
    """Decides for the jobs of one batch's step."""

    def __init__(self, shared: BatchContext) -> None:
        self._shared = shared
        self._is_nested = shared.top is not shared

    def decide(self, entry: Entry, key: KeyRecord | None) -> None:
        """Sets `inline`. `key` is what the job's `once` key holds."""
        inline, wrote = self._is_nested or (self._can_be_inline and not self._needs_its_lane), False
        if key and "journal" in key and key.get("wrote", True):
            inline, wrote = key.get("inline", False), True
        elif entry.get("job"):
            inline, wrote = entry.get("inline", False), entry.get("write", False) or "at" in entry
        possible = (self._is_nested or self._can_be_inline) if inline else not self._is_nested
        if wrote and not possible:
            raise ChainstayError("blocked", _MOVED)
        if inline if possible else not inline:
            entry["inline"] = True
        else:
            entry.pop("inline", None)

    @cached_property
    def _flows(self) -> list[RecordedFlow]:
        return self._shared.recorded.inside(self._shared.step)

    @cached_property
    def _can_be_inline(self) -> bool:
        """A single job is in the workflow, so that history shows its steps. Some flows need a run of their own."""
        step = self._shared.calls
        if not (step and step.is_table) or step.repeat:
            return False
        batched = any(isinstance(one, ClaudeStep) and one.is_batched for each in self._flows for one in each.flow.steps)
        return not batched and not any(
            each.has_state or each.has_callback or each.flow.max_cost or each.flow.max_total_tokens
            for each in self._flows
        )

    @cached_property
    def _needs_its_lane(self) -> bool:
        """A named flow or an agent counts towards `concurrency` until it has ended, which people use to pace it."""
        step = self._shared.step
        if step.inner_steps():
            return False
        paced = any(_waits(inner) for each in self._flows for inner in each.flow.steps)
        return paced or (isinstance(step, CallStep) and step.concurrency == 1)


def _waits(step: Step) -> bool:
    polls = isinstance(step, CallStep) and step.repeat and step.repeat.every
    return bool(isinstance(step, Wait | WaitFor) or step.delay_before or step.delay_after or polls)
