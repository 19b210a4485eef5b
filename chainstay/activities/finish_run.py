"""The small activities around the steps: conditions, decisions, notifications and a run's end."""

import asyncio
from typing import Any

from chainstay.engine.launches import prepare_launch, save_launch, state_key
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.flow.step import CallStep
from chainstay.json_values import as_text, digest, dumps, is_list, loads
from chainstay.protocol.messages import Ending, Notice, Options, Query, Result, Run, Value
from chainstay.protocol.record import Failure
from chainstay.storage.values import Table, serialise
from chainstay.templates.render import condition, render

_SHOWN_BYTES = 400 * 1024
_SHOWN_ROWS = 2000


async def evaluate(runtime: Runtime, query: Query) -> Result:
    recorded = await runtime.recorded(query.run)
    step = recorded.steps[query.step]
    scope = await runtime.scope(query.run, query.scope)
    try:
        if query.field == "when":
            return Result(plain=await asyncio.to_thread(condition, step.when, scope))
        output = await runtime.values(query.run).unpack(query.output)
        result = output if isinstance(step, CallStep) and step.for_each is not None else step.value(output)
        labels = await asyncio.to_thread(render, step.route, scope | {"result": result, "output": output})
        return Result(plain=[as_text(label)[:200] for label in (labels if is_list(labels) else [labels])[:1000]])
    except ChainstayError as error:
        return _failed(runtime, error, f"{recorded.flow.place(step.id)}, `{query.field}`", step.id)


async def log_decision(runtime: Runtime, notice: Notice) -> None:
    await runtime.blobs.put(f"{notice.run.journal}/decisions/{digest(notice.wait.id.encode())}", dumps(notice))


async def prepare_notification(runtime: Runtime, notice: Notice) -> dict[str, Any]:
    """Gives the id and the launch of the flow that tells a person of a wait."""
    run, wait = notice.run, notice.wait
    flow = await asyncio.to_thread(runtime.catalog.named, wait.notify or "")
    about = {
        "run": run.id.partition("/")[0],
        "flow": run.flow,
        **wait.model_dump(include={"id", "kind", "step", "message"}),
    }
    given = {name: value for name, value in about.items() if flow.inputs is None or name in flow.inputs}
    child = f"{run.id}/notify-{wait.id}"
    launch = await prepare_launch(runtime, lambda: flow, child, "notify", given, options=Options(quiet=True, depth=1))
    return {"id": child, "launch": await save_launch(runtime, launch)}


async def finish(runtime: Runtime, ending: Ending) -> Result:
    state = ending.state
    await runtime.blobs.put(state_key(state.run.journal, state.run.generation), dumps(state))
    if not state.run.options.depth:
        await release(runtime, state.run)
    if not ending.completed:
        return Result()
    flow, values = (await runtime.recorded(state.run)).flow, runtime.values(state.run)
    if state.output_reads is None:
        value = state.last_output()
    else:
        try:
            output = await asyncio.to_thread(
                render, flow.output, await runtime.scope(state.run, state.scope(state.output_reads))
            )
        except ChainstayError as error:
            return Result() if state.has_withheld() else _failed(runtime, error, f"The `output` of {flow.name}")
        value = await values.pack(runtime.secrets.clean(output, serialise(output)[0]))
    if state.run.options.depth:
        return Result(value=await values.pack({"result": await values.unpack(value)}))
    if not (value.blob or value.tables):
        return Result(value=value, plain=value.data)
    return Result(value=value, plain=await asyncio.to_thread(_shown, await values.unpack(value), value))


async def release(runtime: Runtime, run: Run) -> None:
    await runtime.sessions.release(run.root)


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


def _failed(runtime: Runtime, error: ChainstayError, place: str, step: str = "") -> Result:
    return Result(
        error=Failure(code=error.code, message=runtime.secrets.redact(f"{place}: {error.message}"), step=step)
    )
