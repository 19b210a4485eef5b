"""Prepares a sub-flow, which the workflow runs as a child."""

from chainstay import limits
from chainstay.engine.call import Call, CallContext
from chainstay.engine.launches import checked_input, save_launch
from chainstay.errors import ChainstayError
from chainstay.json_values import dumps, is_list, kind_of, without_tables
from chainstay.nodes.sub_flow import SubFlow
from chainstay.protocol.messages import Job, Launch


async def prepare(step: SubFlow, context: CallContext) -> Call:
    work = context.work
    parent = work.batch.run
    if parent.options.depth >= limits.FLOW_DEPTH:
        raise ChainstayError("too_large", f"Flows are nested more than the limit of {limits.FLOW_DEPTH} deep.")
    flow = (await work.runtime.definition(parent.definition))[step.flow].flow
    rows = await context.render(step.rows)
    if step.rows is not None and not is_list(rows):
        raise ChainstayError("template", f"`rows` gave {kind_of(rows)}, not a table or a list.")
    rendered = await context.compute(lambda value, _: without_tables(value), await context.render(step.input))
    given = checked_input(flow, rendered, has_rows=rows is not None)
    if work.runtime.secrets.clean(given, dumps(given)) is not given:
        message = "A sub-flow's input is recorded, so it may hold no credential. Write the ${NAME} in the sub-flow."
        raise ChainstayError("blocked", message)

    async def send() -> Job:
        key = context.entry["key"]
        run = parent.model_copy(
            update={
                "id": f"{parent.id}/{key}",
                "flow": flow.name,
                "journal": f"{parent.root}/flows/{key}",
                "started_at": "",
                "options": parent.options.model_copy(update={"depth": parent.options.depth + 1}),
            }
        )
        launch = Launch(
            run=run,
            input=await work.values.pack(given),
            rows=None if rows is None else await work.values.pack(await work.values.table(rows)),
            timeout=step.timeout,
            tokens_left=work.batch.tokens_left,
            home=work.batch.home,
        )
        return Job(
            kind="flow", data={"flow": flow.name, "id": run.id, "launch": await save_launch(work.runtime, launch)}
        )

    request = {"input": given, "rows": rows}
    return Call(send, request, write=False, audited=False, delegated=True, resumable=True)
