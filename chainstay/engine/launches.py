"""Prepares a run in the blob store, and gives the workflow its first state."""

import asyncio
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError
from temporalio import activity

from chainstay.engine.catalog import store_flow
from chainstay.engine.catch_up import catch_up
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError, suggest
from chainstay.flow import graph
from chainstay.flow.model import Flow
from chainstay.flow.step import CallStep
from chainstay.formats.native import restore_flow
from chainstay.json_schema.schema import Schema
from chainstay.json_values import digest, dumps, is_list, kind_of
from chainstay.protocol.messages import Launch, Options, Run, Start, State, StepState
from chainstay.storage.blobs import run_folder
from chainstay.storage.namespace_marker import stamp
from chainstay.storage.values import Values


def launch_key(journal: str, generation: int) -> str:
    return f"{journal}/launch-{generation}"


def state_key(journal: str, generation: int) -> str:
    return f"{journal}/state-{generation}"


def checked_input(flow: Flow, given: Any, *, has_rows: bool) -> Any:
    """The input with its defaults, converted and validated."""
    over_rows = (
        step for step in flow.steps if isinstance(step, CallStep) and "rows" in graph.reads(flow, step.for_each)
    )
    if not has_rows and (step := next(over_rows, None)):
        message = f"{flow.place(step.id)} runs over `rows`. Give a table with --rows, or a list as the input `rows`."
        raise ChainstayError("invalid_input", message)
    given = {} if given is None else given
    if flow.inputs is None:
        return given
    if not isinstance(given, dict):
        raise ChainstayError("invalid_input", f"The input of {flow.name} must be an object, not {kind_of(given)}.")
    try:
        converted = Schema(flow.input_schema()).convert(given)
    except ChainstayError as error:
        raise ChainstayError("invalid_input", f"The input of {flow.name} does not fit. {error.message}") from None
    return {name: schema["default"] for name, schema in flow.inputs.items() if "default" in schema} | converted


def split_rows(flow: Flow, given: Any) -> tuple[Any, Any]:
    """The input, and the table that a list named `rows` in it stands for."""
    if isinstance(given, dict) and "rows" not in (flow.inputs or {}) and is_list(given.get("rows")):
        return given if flow.inputs is None else {k: v for k, v in given.items() if k != "rows"}, given["rows"]
    return given, None


async def prepare_launch(
    runtime: Runtime,
    find: Callable[[], Flow],
    run_id: str,
    token: str,
    given: Any,
    rows: Any = None,
    options: Options | None = None,
) -> Launch:
    """Records the flow, its sub-flows and the input. `token` tells this run from any other that has had its id.

    `find` gives the flow. It is called in a thread, since it may read files.
    """
    journal = f"{run_folder(run_id)}/{token}"

    def record() -> tuple[Flow, bytes, Any, Any]:
        flow = find()
        stored = {name: store_flow(each) for name, each in runtime.catalog.with_sub_flows(flow).items()}
        rest, table = split_rows(flow, given) if rows is None else (given, rows)
        return (
            flow,
            dumps({"version": 1, "flows": stored}),
            checked_input(flow, rest, has_rows=table is not None),
            table,
        )

    flow, content, checked, rows = await asyncio.to_thread(record)
    definition = f"{journal}/definition-{digest(content)}"
    await runtime.blobs.put(definition, content)
    values = Values(runtime.blobs, journal)
    run = Run(
        id=run_id, flow=flow.name, definition=definition, journal=journal, root=journal, options=options or Options()
    )
    table = None if rows is None else await values.pack(await values.table(rows))
    return Launch(run=run, input=await values.pack(checked), rows=table)


async def save_launch(runtime: Runtime, launch: Launch) -> dict[str, str]:
    """Gives the workflow's second argument."""
    key = launch_key(launch.run.journal, launch.run.generation)
    await runtime.blobs.put(key, dumps(launch))
    return {"launch": key}


async def begin(runtime: Runtime, start: Start) -> State:
    if start.launch is None:
        scheduled_at = await catch_up(activity.client(), start.id, start.scheduled_at, start.started_at)
        launch = await prepare_launch(
            runtime,
            lambda: _alone(runtime, start) or runtime.catalog.named(start.flow),
            start.id,
            start.first_run_id,
            start.input,
        )
        launch.run.started_at, launch.run.scheduled_at = start.started_at, scheduled_at
        await save_launch(runtime, launch)
    else:
        launch = await _verified(runtime, start)
    run = launch.run
    if run.journal == run.root:
        await stamp(activity.client(), runtime.blobs, run.journal, run.id)
    run.started_at = run.started_at or start.started_at
    recorded = await runtime.recorded(run)
    flow = recorded.flow
    plan = await asyncio.to_thread(graph.plan, flow) if recorded.plan is None else recorded.plan
    recorded.plan = plan
    budgets = [each for each in (flow.max_total_tokens, launch.tokens_left) if each is not None]
    state = State(
        run=run,
        plan=plan,
        input=launch.input,
        rows=launch.rows,
        output_reads=graph.reads(flow, flow.output) if "output" in flow.model_fields_set else None,
        max_tokens=min(budgets, default=None),
        home=launch.home,
        timeout=launch.timeout,
    )
    await _carry_on(runtime, state)
    return state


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
    named = isinstance(key, str) and key.startswith("runs/") and ".." not in key
    content = await runtime.blobs.find(key) if named and key and key.rpartition("/")[2].startswith("launch-") else None
    launch = None if content is None else Launch.model_validate_json(content)
    if launch is None or (launch.run.id, launch.run.flow) != (start.id, start.flow):
        raise ChainstayError(
            "invalid_input",
            "A flow takes one argument, its input. If a chainstay command started this run, it does not share the "
            "worker's blob store: set CHAINSTAY_BLOBS alike for both.",
        )
    return launch


async def _carry_on(runtime: Runtime, state: State) -> None:
    """A retry keeps the steps that ended well and follow from none that did not. The journal guards the rest."""
    for generation in reversed(range(state.run.generation)):
        if (content := await runtime.blobs.find(state_key(state.run.journal, generation))) is not None:
            break
    else:
        return
    old = State.model_validate_json(content)
    state.wrote = old.wrote
    state.usage = {} if state.run.options.depth else old.usage
    if (old.input, old.rows) != (state.input, state.rows):
        return
    for step in state.plan:
        known = old.steps.get(step.id, StepState())
        well = known.ended and not known.partial and (known.status != "failed" or known.recovered)
        if well and all(parent in state.steps for parent in (*step.needs, *step.after, *step.catches)):
            state.steps[step.id] = known
