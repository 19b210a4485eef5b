"""`state` and `remember`: a run sees its flow's state as it was at the start, and changes it only by completing."""

import asyncio
from typing import Any

from chainstay.engine.redacted import RedactedTexts
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.flow import graph
from chainstay.flow.model import Flow
from chainstay.json_values import digest, dumps, without_tables
from chainstay.protocol.messages import Run, Value
from chainstay.protocol.state import State
from chainstay.storage import flow_state
from chainstay.storage.flow_state import Change
from chainstay.templates.render import render


async def state_at_start(runtime: Runtime, run: Run, flow: Flow) -> Value:
    """A name that has not been remembered yet is null."""
    return await runtime.values(run).pack(dict.fromkeys(flow.remember) | (await _seen(runtime, run)).values)


async def remember(runtime: Runtime, state: State) -> list[str]:
    """For a run that completes. Gives the notes for its record."""
    run, blobs = state.run, runtime.blobs
    if run.options.dry_run:
        return []
    if failed := [name for name, step in state.steps.items() if step.is_unmended]:
        return [f"`remember` stored nothing, since {failed[0]} has failures. A `retry` that mends them stores it."]
    # A sub-flow's change waits for the outermost run, which may yet fail to handle what the sub-flow has listed.
    folder = f"{run.root}/to-remember"
    if values := await _rendered(runtime, state):
        change = Change(flow=run.flow, order=(await _seen(runtime, run)).order, values=values)
        await blobs.put(f"{folder}/{digest(run.journal.encode())}", flow_state.content_of(change))
    if run.journal == run.root:
        for change in await blobs.load_all(await blobs.keys(folder), flow_state.parse):
            await flow_state.write(blobs, change)
    return []


async def _seen(runtime: Runtime, run: Run) -> Change:
    """It is kept with the run, so that a retry lists what the first attempt listed."""
    key = f"{run.journal}/flow-state"
    if not await runtime.blobs.exists(key):
        await runtime.blobs.create(key, dumps(vars(await flow_state.read(runtime.blobs, run.flow))))
    return await runtime.blobs.load(key, flow_state.parse)


async def _rendered(runtime: Runtime, state: State) -> dict[str, Any]:
    """Null leaves a value as it was, or a night with nothing new would send a cursor back to the start."""
    recorded = await runtime.definitions.of(state.run)
    written = recorded.flow.remember
    stored = state.scope(graph.reads(recorded.flow, written))
    redacted = RedactedTexts(runtime.blobs, state.run, recorded.secrets)
    scope = await redacted.watch(await runtime.scope(state.run, stored), stored)
    try:
        if recorded.secrets.named_in(written):
            raise ChainstayError("blocked", "It is stored and shown, so it may hold no credential.")
        values = await asyncio.to_thread(lambda: without_tables(render(written, scope)))
        await redacted.check(lambda: dumps(values), scope, "It would store")  # The next run would take it for data.
    except ChainstayError as error:
        raise ChainstayError(error.code, f"The `remember` of {state.run.flow}: {error.message}") from None
    return {name: value for name, value in values.items() if value is not None}
