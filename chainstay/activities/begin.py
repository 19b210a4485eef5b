"""A run's first activity. It records the flow, and gives the workflow its plan and its first state."""

from pydantic import ValidationError
from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.catch_up import catch_up
from chainstay.engine.first_state import first_state
from chainstay.engine.launches import prepare_launch
from chainstay.engine.retry_plan import carry_on
from chainstay.engine.runtime import Runtime, current_runtime
from chainstay.errors import ChainstayError, suggest
from chainstay.flow.model import Flow
from chainstay.formats.native import restore_flow
from chainstay.protocol import names
from chainstay.protocol.messages import Launch, Start, resume_key
from chainstay.protocol.state import State
from chainstay.storage.blobs import run_folder
from chainstay.storage.launches import find_launch, save_launch
from chainstay.storage.namespace_marker import mark_journal
from chainstay.storage.once_keys import JOBS


@activity.defn(name=names.BEGIN)
@translates_errors
async def begin(start: Start) -> State:
    runtime = current_runtime.get()
    launch = await (_from_input(runtime, start) if start.launch is None else _verified(runtime, start))
    run = launch.run
    run.started_at = run.started_at or start.started_at
    if run.journal == run.root:
        await mark_journal(activity.client(), runtime.blobs, run.journal, run.id)
    resumed = await runtime.blobs.load_if_there(resume_key(run.journal, run.generation), State.model_validate_json)
    if resumed:
        return resumed
    state = await first_state(runtime, launch)
    await carry_on(runtime, state)
    return state


async def _from_input(runtime: Runtime, start: Start) -> Launch:
    """After a reset, or a crash just now, the launch exists already, and the run keeps the flow that it began with."""
    if known := await find_launch(runtime.blobs, f"{run_folder(start.id)}/{start.first_run_id}"):
        return known
    scheduled_at = await catch_up(activity.client(), start.id, start.scheduled_at, start.started_at)
    launch = await prepare_launch(
        runtime,
        lambda: _alone(runtime, start) or runtime.catalog.named(start.flow),
        start.id,
        start.first_run_id,
        start.input,
    )
    launch.run.started_at, launch.run.scheduled_at = start.started_at, scheduled_at
    await save_launch(runtime.blobs, launch)
    return launch


def _alone(runtime: Runtime, start: Start) -> Flow | None:
    """A node type started by its own name. Input only fills in templates, so it defines nothing."""
    kind = start.flow.removeprefix("chainstay.")  # With the prefix, no flow of the same name can stand in its way.
    spec = runtime.specs.get(kind)
    if spec is None or not spec.standalone or runtime.catalog.has(start.flow):
        return None
    given = start.input if isinstance(start.input, dict) else {}
    for name in given.keys() - set(spec.standalone):
        raise ChainstayError(
            "invalid_input", f"{start.flow} takes no {name!r}. {suggest(name, spec.standalone, 'fields')}"
        )
    for name, field in spec.model_fields.items():
        if name in spec.standalone and field.is_required() and name not in given:
            raise ChainstayError("invalid_input", f"The input of {start.flow} needs `{name}`.")
    used = given.get("connections") or [given.get("connection", "")]
    if not all(isinstance(name, str) for name in used):
        raise ChainstayError("invalid_input", "Workflow input cannot define a connection. Give the name of one.")
    fields = {name: given[name] if name in spec.verbatim else f"{{{{ input.{name} }}}}" for name in sorted(given)}
    try:
        return restore_flow({"name": start.flow, "steps": [{"id": kind, "type": kind, **fields}]}, runtime.specs)
    except ValidationError as error:
        problems = "; ".join(each["msg"] for each in error.errors())
        raise ChainstayError("invalid_input", f"The input of {start.flow} does not fit: {problems}") from None


async def _verified(runtime: Runtime, start: Start) -> Launch:
    """Only Chainstay writes blobs with a launch's name, and a launch serves only the run that it was made for."""
    key = start.launch.get("launch") if isinstance(start.launch, dict) else None
    named = isinstance(key, str) and key.startswith(("runs/", f"{JOBS}/")) and ".." not in key
    launch = None
    if named and key and key.rpartition("/")[2].startswith("launch-"):
        launch = await runtime.blobs.load_if_there(key, Launch.model_validate_json)
    if launch is None or (launch.run.id, launch.run.flow) != (start.id, start.flow):
        raise ChainstayError(
            "invalid_input",
            "A flow takes one argument, its input. If a chainstay command started this run, it does not share the "
            "worker's blob store: set CHAINSTAY_BLOBS alike for both.",
        )
    return launch
