"""Fills a retried step's new journal with the outcomes that its calls had in the run's earlier attempts."""

import asyncio

from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call_pipeline import CallPipeline
from chainstay.engine.earlier_calls import EarlierCalls
from chainstay.engine.write_ledger import Written, carried_over, written
from chainstay.protocol.messages import Value
from chainstay.storage import large_rows
from chainstay.storage.entries import Entry
from chainstay.storage.launches import find_launch
from chainstay.storage.values import Table

_MOST_UNSTORED = 500


async def carry_over(shared: BatchContext, pipeline: CallPipeline, source: Table | None, inputs: str) -> bool:
    """Copies each earlier entry to the row that it now belongs to. Returns whether every earlier write found a row."""
    batch, calls = shared.batch, shared.calls
    earlier = EarlierCalls(shared.runtime.blobs, batch.run, batch.unit)
    await earlier.open()
    matches = await earlier.in_place(inputs) or earlier.match(
        source,
        pipeline.request_of,
        one_call=bool(calls and calls.first_only),
        once=bool(calls and calls.once),
    )
    journal, carrier, unstored = shared.journal, Carrier(shared), 0
    entered: dict[int, set[int]] = {}  # An attempt at this generation has entered these, and may since have sent them.
    async for (page, index), call in matches:
        if page not in entered:
            entered[page] = set((await journal.open(page)).entries)
        if index in entered[page]:
            continue
        old = await earlier.entry(call)
        if old.get("inline") or old.get("torn"):
            old = old | Entry(
                i=index, state=old["state"], earlier=[*old.get("earlier", ()), (call.generation, *call.place)]
            )
        if entry := await carrier.entry(old, index, call.generation, in_table=call.in_table):
            journal.add(page, entry)
            if (unstored := unstored + 1) % _MOST_UNSTORED == 0:
                await journal.commit()
    await journal.commit()
    return not earlier.unclaimed


class Carrier:
    """Turns a call's entry from an earlier attempt of the run into the one that this attempt starts from."""

    def __init__(self, shared: BatchContext) -> None:
        self._shared = shared
        batch = shared.batch
        self._redo = not batch.part and batch.step in shared.recorded.redone(batch.run.options)
        self._rereads = not batch.part and shared.recorded.rereads(batch.step, batch.run.options)
        self._edited: dict[int, bool] = {}

    async def entry(self, old: Entry, index: int, generation: int, *, in_table: bool) -> Entry | None:
        """None if the call starts afresh."""
        shared = self._shared
        can_confirm = bool(getattr(shared.step, "confirm", None))
        entry = carried_over(old, index, shared.batch.run.options, redo=self._redo, can_confirm=can_confirm)
        if entry is None or "before" not in entry:
            return entry
        before = entry["before"] = entry["before"].copy()
        reshaped = in_table != shared.table
        if before["state"] == "ok" and (reshaped or self._rereads or await self._was_edited(generation)):
            before["edited"] = True
            kept = written(before) is not Written.NO or shared.step.spends_tokens
            if kept and "output" not in before and (reshaped or getattr(shared.step, "select", None)):
                # Only the step's value was stored, and the step now wants it in another shape.
                value = (await asyncio.to_thread(large_rows.whole, shared.runtime.blobs, before))["value"]
                whole = await shared.values.pack(shared.step.with_value({}, value)) if in_table else None
                before["output"] = (whole or Value(**value)).model_dump()
        return entry

    async def _was_edited(self, generation: int) -> bool:
        if generation not in self._edited:
            runtime, run, step = self._shared.runtime, self._shared.batch.run, self._shared.batch.step
            # A conversation goes on as it began.
            launch = None if self._shared.batch.part else await find_launch(runtime.blobs, run.journal, generation)
            now = self._shared.recorded
            then = now if launch is None else (await runtime.definitions.flows(launch.run.definition)).get(run.flow)
            self._edited[generation] = then is not now and (
                then is None
                or step not in then.steps
                or then.fingerprint(step, call_only=True) != now.fingerprint(step, call_only=True)
            )
        return self._edited[generation]
