"""Works out what a retry will keep and redo, on the flow as it was recorded or as its file is now."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chainstay.engine.catalog import Catalog
from chainstay.engine.definitions import RecordedFlow, definition_content
from chainstay.engine.launches import checked_input, save_definition
from chainstay.engine.retry_plan import kept_steps, last_state, refuse_renamed_writes
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError, suggest
from chainstay.flow.model import Flow
from chainstay.json_values import loads
from chainstay.protocol.messages import Launch
from chainstay.protocol.state import StepState
from chainstay.runs.handle import View
from chainstay.storage.journal import lost_entries
from chainstay.storage.launches import launch_of


@dataclass
class RetryPlan:
    """What a retry would do. Nothing has been stored yet."""

    launch: Launch
    kept: list[str]
    redone: dict[str, str]
    """Why each of the other steps is run again. Its finished writes are kept all the same."""
    removed: list[str]
    file_changed: bool
    """The flow's file, or a sub-flow's, now says something else than the retry will go by."""
    definition: bytes | None = None
    """The reloaded flows."""

    async def stored(self, runtime: Runtime) -> Launch:
        if self.definition:
            self.launch.run.definition = await save_definition(runtime.blobs, self.launch.run.journal, self.definition)
        return self.launch


async def plan_retry(runtime: Runtime, view: View, *, reload: bool, from_step: str | None, **changes: Any) -> RetryPlan:
    run, run_id, blobs = view.run, view.record.id, runtime.blobs
    if not view.ended:
        raise ChainstayError("invalid_input", f"{run_id} is still {view.record.status}. Retry it once it has ended.")
    if run is None:
        raise ChainstayError("invalid_input", f"{run_id} ended before its first step. Start a new run.")
    if run.options.depth:
        raise ChainstayError("invalid_input", f"{run_id} is a sub-flow. Retry {run_id.partition('/')[0]}.")
    launch = await launch_of(blobs, run)
    for witness in view.witnesses:
        if not await blobs.exists(witness):
            raise ChainstayError("storage", str(lost_entries(blobs, witness)))
    asked = {"unknown": "keep", "approved_by": None, "reloaded": reload, "redo_from": from_step, **changes}
    launch.run = run.model_copy(
        update={"generation": run.generation + 1, "options": run.options.model_copy(update=asked)}
    )
    then = now = await runtime.definitions.of(run)
    definition, changed = None, False
    if reload:
        definition = await asyncio.to_thread(lambda: definition_content(_from_files(runtime, then.flow)))
        now = (await asyncio.to_thread(runtime.definitions.restore, loads(definition)))[run.flow]
        await refuse_renamed_writes(runtime, launch.run, now)
    else:
        changed = await asyncio.to_thread(_has_changed, runtime, then)
    if from_step is not None and from_step not in now.steps:
        raise ChainstayError(
            "invalid_input", f"There is no step {from_step!r}. {suggest(from_step, now.steps, 'steps')}"
        )
    same_input = not reload or await _refit_input(runtime, launch, now.flow)
    state = await last_state(blobs, launch.run)
    # A run that stored no state is run from the top, and its journal then keeps the steps that its record shows done.
    steps = state.steps if state and state.run.generation == run.generation else _from_record(view)
    kept = kept_steps(steps, then, now, launch.run.options) if same_input else set()
    redone = {name: _why(name, steps.get(name), then, now, launch) for name in now.steps if name not in kept}
    removed = [name for name in then.steps if name not in now.steps]
    return RetryPlan(launch, [name for name in now.steps if name in kept], redone, removed, changed, definition)


def _from_files(runtime: Runtime, recorded: Flow) -> dict[str, Flow]:
    """Reads the flow again: from where the run read it, or if that path is a deployed worker's, by its name in our
    folder.
    """
    if recorded.origin is None:
        raise ChainstayError("invalid_input", "This run was not started from a file, so there is nothing to reload.")
    catalog, path = runtime.catalog, Path(recorded.origin.path)
    if path.exists() and path.parent != runtime.settings.flows.resolve():
        catalog = Catalog(runtime.settings.model_copy(update={"flows": path.parent}), runtime.specs, runtime.secrets)
    flow = catalog.at(path) if path.exists() else catalog.named(recorded.name)
    if flow.name != recorded.name:
        message = (
            f"{path.name} now names its flow {flow.name!r}, and a run keeps its name. Set `name: {recorded.name}`."
        )
        raise ChainstayError("invalid_flow", message)
    return catalog.with_sub_flows(flow)


def _has_changed(runtime: Runtime, then: RecordedFlow) -> bool:
    def meaning(flow: Flow) -> Any:  # Connections and accounts are read afresh in any case.
        return flow.model_dump(mode="json", exclude_unset=True, exclude={"origin", "connections", "accounts"})

    try:
        now = _from_files(runtime, then.flow)
    except ChainstayError:
        return bool(then.flow.origin and Path(then.flow.origin.path).exists())
    return {name: meaning(flow) for name, flow in now.items()} != {
        name: meaning(each.flow) for name, each in then.flows.items()
    }


async def _refit_input(runtime: Runtime, launch: Launch, flow: Flow) -> bool:
    """Holds the run's input to the reloaded flow, and says whether it is as it was."""
    values = runtime.values(launch.run)
    given = old = await values.unpack(launch.input)
    if flow.inputs is not None and isinstance(given, dict):
        given = {name: value for name, value in given.items() if name in flow.inputs}
    if (new := checked_input(flow, given, has_rows=launch.rows is not None)) != old:
        launch.input = await values.pack(new)
    return bool(new == old)


def _from_record(view: View) -> dict[str, StepState]:
    return {
        name: StepState(
            status=step.status,
            ended=step.status in ("completed", "skipped"),
            partial=bool(step.rows and step.rows.failed),
        )
        for name, step in view.record.steps.items()
    }


def _why(name: str, known: StepState | None, then: RecordedFlow, now: RecordedFlow, launch: Launch) -> str:
    options = launch.run.options
    if name not in then.steps:
        return "new"
    if name in now.redone(options.model_copy(update={"reloaded": False})):
        return "asked for afresh"
    if then.fingerprint(name) != now.fingerprint(name):
        return "edited"
    if name in now.redone(options) or now.rereads(name, options):
        return "its file is read again"
    if known is None or known.status == "pending":
        return "not reached"
    if known.status in ("failed", "cancelled"):
        return known.status
    return "failed in part" if known.partial else "what it follows may change"
