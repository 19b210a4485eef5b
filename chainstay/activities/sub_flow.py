"""Prepares a sub-flow, which the workflow runs as a child."""

from temporalio import activity

from chainstay import limits
from chainstay.clients.workflow_ids import child_id
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.engine.launches import checked_input, save_definition, save_launch
from chainstay.errors import ChainstayError
from chainstay.json_values import is_list, kind_of, without_tables
from chainstay.nodes.sub_flow import SubFlow
from chainstay.protocol.batch import Batch, BatchResult, Job
from chainstay.protocol.messages import Launch, Run
from chainstay.storage.values import Values


@activity.defn(name=SubFlow.activity)
@translates_errors
async def sub_flow(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: SubFlow, context: CallContext) -> Call:
    parent = context.batch.run
    if parent.options.depth >= limits.FLOW_DEPTH:
        raise ChainstayError("too_large", f"Flows are nested more than the limit of {limits.FLOW_DEPTH} deep.")
    flow = context.flow(step.flow)
    rows = await context.render(step.rows)
    if step.rows is not None and not is_list(rows):
        raise ChainstayError("template", f"`rows` gave {kind_of(rows)}, not a table or a list.")
    rendered = await context.compute(lambda value, _: without_tables(value), await context.render(step.input))
    given = checked_input(flow, rendered, has_rows=rows is not None)
    if context.secrets.named_in([step.input, step.rows]):
        message = "A sub-flow's input is recorded, so it may hold no credential. Write the ${NAME} in the sub-flow."
        raise ChainstayError("blocked", message)

    async def send() -> Job:
        run = await _child_run(context, flow.name)
        values = Values(context.values.blobs, run.shared or parent.journal)
        launch = Launch(
            run=run,
            input=await values.pack(given),
            rows=None if rows is None else await values.pack(await values.table(rows)),
            timeout=step.timeout,
            tokens_left=context.batch.tokens_left,
            session_worker=context.batch.session_worker,
        )
        return Job(
            kind="flow", data={"flow": flow.name, "id": run.id, "launch": await save_launch(values.blobs, launch)}
        )

    request = {"input": given, "rows": rows}
    return Call(send, request, write=False, audited=False, delegated=True, resumable=True)


async def _child_run(context: CallContext, flow: str) -> Run:
    parent, blobs = context.job_run, context.values.blobs
    options = {"depth": parent.options.depth + 1, "redo_from": "*" if context.is_redone else None}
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
            "options": parent.options.model_copy(update=options | {"in_row": context.is_for_a_row}),
        }
    )
