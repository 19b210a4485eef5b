"""Keeps a run's record in its memo, so that looking at the run needs no worker.

The memo has a key for each step, which keeps the history linear in steps. What would make it large goes to the blob
store, and the memo names the blob.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from temporalio import workflow

from chainstay.json_values import dumps, shorten
from chainstay.protocol import names
from chainstay.protocol.messages import FORMAT, Header, Overflow
from chainstay.protocol.record import PAUSED_MEMO, RUN_MEMO, STEP_MEMO, WITNESS_MEMO, StepRecord, Wait, usage_and_cost
from chainstay.protocol.state import OverflowToSave, StepState
from chainstay.workflows.outages import Outages
from chainstay.workflows.run_state import RunState, start_local

_SHORT_WAITS = 10
_KEY_BYTES = 50
"""What an entry takes beyond its name and content."""


class Memo:
    """Writes the memo whenever the run has changed."""

    def __init__(self, header: Callable[[], Header]) -> None:
        self._header = header
        self.outages = Outages(self.write_header)
        self.run: RunState | None = None
        self._written: Header | None = None
        self._steps: dict[str, dict[str, Any]] = {}
        """The steps that are in the memo itself."""
        self._sizes: dict[str, int] = {}
        self._overflow: str | None = None
        self._saved_waits: list[Wait] = []
        self._paused: set[str] = set()
        self._witness: str | None = None
        self._writing = asyncio.Lock()

    def is_behind(self) -> bool:
        return bool(self.run and self.run.changed) or self._header() != self._written

    async def wait_until_due(self) -> None:
        """Nobody can read the memo between two local activities, so it is written then only if they take long."""
        await workflow.wait_condition(self.is_behind)
        if (run := self.run) and run.local_activities:
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: not run.local_activities, timeout=1, timeout_summary="memo")

    async def write(self) -> None:
        async with self._writing:
            changes = await self.changes()
            if changes:
                workflow.upsert_memo(changes)

    async def whole(self) -> dict[str, Any]:
        """The memo for the next execution."""
        async with self._writing:
            await self.changes()
            steps = {STEP_MEMO + name: step for name, step in self._steps.items()}
            return steps | {RUN_MEMO: self._fitted(self._header()), WITNESS_MEMO: self._witness or ""}

    def write_header(self) -> None:
        """Needs no blob store, so it can say that the store is away."""
        header = self._header()
        workflow.upsert_memo({RUN_MEMO: self._fitted(header)})
        self._written = header.model_copy(deep=True) if not self._is_large(header.record.waiting) else None

    async def changes(self) -> dict[str, Any]:
        """Each entry that the memo is behind on, or None for one that it is to lose."""
        run, changes = self.run, {}
        header = self._header().model_copy(deep=True)
        if run:
            changes = self._changed_steps(run)
            waits = header.record.waiting if self._is_large(header.record.waiting) else []
            if sum(self._sizes.values()) > run.tuning.memo_bytes or waits not in ([], self._saved_waits):
                changes = await self._move_to_store(run, waits)
            if (PAUSED_MEMO in workflow.info().raw_memo) != bool(self._paused):
                changes[PAUSED_MEMO] = True if self._paused else None
            if run.state.witness != self._witness:
                changes[WITNESS_MEMO] = self._witness = run.state.witness
        if header != self._written:
            changes[RUN_MEMO], self._written = self._fitted(header), header
        return changes

    def _changed_steps(self, run: RunState) -> dict[str, Any]:
        changes = {}
        for name in sorted(run.changed):
            step = run.state.steps[name]
            changes[STEP_MEMO + name] = self._steps[name] = record_of(step).model_dump(exclude_defaults=True)
            self._sizes[name] = len(name) + len(dumps(self._steps[name])) + _KEY_BYTES
            (self._paused.add if "paused" in (step.progress or ()) else self._paused.discard)(name)
        run.changed.clear()
        return changes

    async def _move_to_store(self, run: RunState, waits: list[Wait]) -> dict[str, Any]:
        steps = {name: StepRecord(**step) for name, step in self._steps.items()}
        message = OverflowToSave(
            run=run.state.run, overflow=Overflow(steps=steps, waiting=waits, previous=self._overflow)
        )
        self._overflow = await self.outages.outlast(lambda: start_local(names.SAVE_OVERFLOW, message, str))
        self._steps, self._sizes, self._saved_waits, self._written = {}, {}, waits, None
        return {key: None for key in sorted(workflow.info().raw_memo) if key.startswith(STEP_MEMO)}

    def _is_large(self, waits: list[Wait]) -> bool:
        return bool(waits and self.run and len(dumps(waits)) > self.run.tuning.memo_bytes)

    def _fitted(self, header: Header) -> Header:
        record, cut = header.record, self._is_large(header.record.waiting)
        if cut:
            short: dict[str, Any] = {"calls": [], "rows": [], "answer_schema": None, "edit": None}
            waits = [
                each.model_copy(update=short | {"message": shorten(each.message)})
                for each in record.waiting[:_SHORT_WAITS]
            ]
            record = record.model_copy(update={"waiting": waits})
        return header.model_copy(
            update={"record": record, "format": FORMAT, "overflow": self._overflow, "waits_cut": cut}
        )


def record_of(step: StepState) -> StepRecord:
    fields = {field: getattr(step, field) for field in StepRecord.model_fields}
    return StepRecord.model_construct(**fields | usage_and_cost(step.usage))
