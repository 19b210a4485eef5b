"""Prepares a sub-flow, which runs as a child workflow, or for the rows of a table inside this activity."""

from typing import Any

from temporalio import activity

from chainstay import limits
from chainstay.clients.workflow_ids import child_id
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.engine.launches import checked_input, save_definition
from chainstay.errors import ChainstayError
from chainstay.flow.model import in_place_name
from chainstay.json_values import is_list, kind_of, without_tables
from chainstay.nodes.sub_flow import SubFlow
from chainstay.protocol.batch import Batch, BatchResult, Job
from chainstay.protocol.messages import Launch, Run, Value
from chainstay.storage.launches import save_launch
from chainstay.storage.values import Values


@activity.defn(name=SubFlow.activity)
@translates_errors
async def sub_flow(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: SubFlow, context: CallContext) -> Call:
    parent = context.batch.run
    if parent.options.depth >= limits.FLOW_DEPTH:
        raise ChainstayError("too_large", f"Flows are nested more than the limit of {limits.FLOW_DEPTH} deep.")
    if step.flow is None:
        name, seen = in_place_name(parent.flow, step), context.seen(context.shared.recorded.reads_inside(step))
        return _call(step, context, name, None, None, seen)
    flow = context.flow(step.flow)
    rows = await context.render(step.rows)
    if step.rows is not None and not is_list(rows):
        raise ChainstayError("template", f"`rows` gave {kind_of(rows)}, not a table or a list.")
    rendered = await context.compute(lambda value, _: without_tables(value), await context.render(step.input))
    given = checked_input(flow, rendered, has_rows=rows is not None)
    if context.secrets.named_in([step.input, step.rows]):
        message = "A sub-flow's input is recorded, so it may hold no credential. Write the ${NAME} in the sub-flow."
        raise ChainstayError("blocked", message)

    return _call(step, context, flow.name, given, rows, {"input": given, "rows": rows})


def _call(step: SubFlow, context: CallContext, flow: str, given: Any, rows: Any, request: dict[str, Any]) -> Call:
    async def send() -> Job:
        if context.is_inline:
            return Job(kind="flow", data={"flow": flow, "input": given, "rows": rows})
        run = await _child_run(context, flow)
        values = Values(context.values.blobs, run.shared or context.batch.run.journal)
        launch = Launch(
            run=run,
            input=await values.pack(given),
            rows=None if rows is None else await values.pack(await values.table(rows)),
            outer={} if step.flow else await _outer_scope(context),
            timeout=step.timeout,
            tokens_left=context.batch.tokens_left,
            session_worker=context.batch.session_worker,
        )
        return Job(kind="flow", data={"flow": flow, "id": run.id, "launch": await save_launch(values.blobs, launch)})

    return Call(send, request, write=False, audited=False, delegated=True, resumable=True)


async def _outer_scope(context: CallContext) -> dict[str, Value]:
    return context.batch.scope | await context.job_scope() | {"run": Value(data=context.shared.scope["run"])}


async def _child_run(context: CallContext, flow: str) -> Run:
    parent, blobs = context.job_run, context.values.blobs
    definition = parent.definition
    if parent.shared and not definition.startswith(parent.shared):  # The next run compares its own with this one.
        definition = await save_definition(blobs, parent.shared, await blobs.get(definition))
    return parent.model_copy(
        update={
            "id": child_id(parent, context.key),
            "flow": flow,
            "definition": definition,
            "journal": f"{parent.shared or parent.root}/flows/{context.job_name}",
            "started_at": "",
            "options": context.sub_flow_options,
        }
    )
