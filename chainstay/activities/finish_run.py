"""A run's last activity. It stores the state that a retry starts from, renders the output and does `remember`."""

import asyncio
from typing import Any

from temporalio import activity

from chainstay.clients.memory import at_once
from chainstay.engine import queries
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.cancel_tasks import cancel_tasks
from chainstay.engine.claude.estimate import estimate
from chainstay.engine.redacted import RedactedTexts
from chainstay.engine.remember import remember
from chainstay.engine.runtime import current_runtime
from chainstay.errors import ChainstayError
from chainstay.json_values import dumps, loads
from chainstay.protocol import names
from chainstay.protocol.messages import Value, state_key
from chainstay.protocol.record import Failure
from chainstay.protocol.state import Ending, Evaluated, State
from chainstay.storage.values import Table, serialise

_SHOWN_BYTES = 400 * 1024
_SHOWN_ROWS = 2000


@activity.defn(name=names.FINISH_RUN)
@translates_errors
async def finish_run(ending: Ending) -> Evaluated:
    runtime, run = current_runtime.get(), ending.state.run
    await runtime.blobs.put(stored := state_key(run.journal, run.generation), dumps(ending.state))
    if not ending.completed:
        await cancel_tasks(run)
    if not run.options.depth:
        await runtime.sessions.release(run.root)
    result = await _output(ending.state) if ending.completed else Evaluated()
    if ending.completed and ending.state.remembers and not result.error:
        try:
            result.notes = await remember(runtime, ending.state)
        except ChainstayError as error:
            result = Evaluated(error=Failure(code=error.code, message=runtime.secrets.redact(error.message)))
    if ending.completed and not result.error:
        result.notes += estimate(ending.state, await runtime.definitions.of(run))
    # A retry takes this blob as proof that the store has all that came before it, so first check that it has.
    intact = not ending.state.witness or await runtime.blobs.exists(ending.state.witness)
    return result.model_copy(update={"stored": stored if intact else None})


async def _output(state: State) -> Evaluated:
    runtime = current_runtime.get()
    recorded = await runtime.definitions.of(state.run)
    values = runtime.values(state.run)
    if state.output_reads is None:
        value = state.last_output()
    else:
        redacted, stored = RedactedTexts(runtime.blobs, state.run, recorded.secrets), state.scope(state.output_reads)
        try:
            scope = await redacted.watch(await runtime.scope(state.run, stored), stored)
            heavy = recorded.output_may_take_long or any(value.is_large for value in stored.values())
            output = await queries.flow_output(recorded, redacted, scope, asyncio.to_thread if heavy else at_once)
        except ChainstayError as error:
            failure = None if state.has_withheld() else Failure(code=error.code, message=error.message)
            return Evaluated(error=failure, value=Value(data={"result": None} if state.run.options.depth else None))
        value = await values.pack(output)
    if state.run.options.depth:
        return Evaluated(value=await values.pack({"result": await values.unpack(value)}))
    if not value.is_large:
        return Evaluated(value=value, plain=value.data)
    return Evaluated(value=value, plain=await asyncio.to_thread(_shown, await values.unpack(value), value))


def _shown(output: Any, value: Value) -> Any:
    """The output itself, as long as a person could read it; otherwise with handles in place of what is large."""
    content = serialise(output)[0]
    if len(content) > _SHOWN_BYTES:
        return {"$value": value.blob, "bytes": len(content)}
    if _small(output) and len(whole := dumps(output)) <= _SHOWN_BYTES:
        return loads(whole)
    return loads(content)


def _small(value: Any) -> bool:
    if isinstance(value, Table):
        return len(value) <= _SHOWN_ROWS and len(value.pages) <= 8
    return all(map(_small, value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()))
