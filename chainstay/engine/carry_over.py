"""Starts a retry's unit from what the earlier attempts made of its calls."""

import asyncio
from collections.abc import AsyncIterator

from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call_pipeline import CallPipeline
from chainstay.engine.earlier_calls import EarlierCall, EarlierCalls, Place
from chainstay.engine.write_ledger import Written, carried_over, written
from chainstay.flow.step import CallStep
from chainstay.protocol.messages import Launch, Value, launch_key
from chainstay.storage import large_rows
from chainstay.storage.entries import Entry
from chainstay.storage.values import Table

_MOST_UNSTORED = 500


async def carry_over(shared: BatchContext, pipeline: CallPipeline, source: Table | None, inputs: str) -> bool:
    """Says whether every earlier write has found its row."""
    batch, step = shared.batch, shared.step
    earlier = EarlierCalls(shared.runtime.blobs, batch.run, batch.unit)
    await earlier.open()
    calls = step if isinstance(step, CallStep) and not batch.in_round else None
    matches = await earlier.in_place(inputs) or earlier.match(
        source,
        pipeline.request_of,
        one_call=bool(calls and calls.first_only),
        once=bool(calls and calls.once),
    )
    await _Carrier(shared, earlier).carry(matches)
    return not earlier.unclaimed


class _Carrier:
    """Enters each earlier call in this generation's journal, under its row of today."""

    def __init__(self, shared: BatchContext, earlier: EarlierCalls) -> None:
        self._shared = shared
        self._earlier = earlier
        batch = shared.batch
        self._redo = not batch.part and batch.step in shared.recorded.redone(batch.run.options)
        self._edited: dict[int, bool] = {}
        self._entered: dict[int, set[int]] = {}
        """The rows that an attempt at this generation has entered already, and that may since have been sent."""

    async def carry(self, matches: AsyncIterator[tuple[Place, EarlierCall]]) -> None:
        journal, unstored = self._shared.journal, 0
        async for (page, index), call in matches:
            if page not in self._entered:
                self._entered[page] = set((await journal.open(page)).entries)
            if index not in self._entered[page] and (entry := await self._entry(call, index)):
                journal.add(page, entry)
                if (unstored := unstored + 1) % _MOST_UNSTORED == 0:
                    await journal.commit()
        await journal.commit()

    async def _entry(self, call: EarlierCall, index: int) -> Entry | None:
        shared, old = self._shared, await self._earlier.entry(call)
        can_confirm = bool(getattr(shared.step, "confirm", None))
        entry = carried_over(old, index, shared.batch.run.options, redo=self._redo, can_confirm=can_confirm)
        if entry is None or "before" not in entry:
            return entry
        before = entry["before"] = entry["before"].copy()
        reshaped = call.in_table != shared.table
        if before["state"] == "ok" and (reshaped or await self._was_edited(call.generation)):
            before["edited"] = True
            kept = written(before) is not Written.NO or shared.step.spends_tokens
            if kept and "output" not in before and (reshaped or getattr(shared.step, "select", None)):
                # Only the step's value was stored, and the step now wants it in another shape.
                value = (await asyncio.to_thread(large_rows.whole, shared.runtime.blobs, before))["value"]
                whole = await shared.values.pack(shared.step.with_value({}, value)) if call.in_table else None
                before["output"] = (whole or Value(**value)).model_dump()
        return entry

    async def _was_edited(self, generation: int) -> bool:
        if generation not in self._edited:
            runtime, run, step = self._shared.runtime, self._shared.batch.run, self._shared.batch.step
            launch = None
            if not self._shared.batch.part:  # A conversation goes on as it began.
                launch = await runtime.blobs.load_if_there(
                    launch_key(run.journal, generation), Launch.model_validate_json
                )
            then = await runtime.definitions.of(launch.run) if launch else self._shared.recorded
            now = self._shared.recorded
            self._edited[generation] = then is not now and (
                step not in then.steps
                or then.fingerprint(step, call_only=True) != now.fingerprint(step, call_only=True)
            )
        return self._edited[generation]
