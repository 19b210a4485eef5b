"""A run's sub-flows, and the run that a sub-flow is a part of."""

import json

from chainstay.clients.temporal import describe
from chainstay.clients.workflow_ids import is_sub_flow, outermost_id
from chainstay.protocol.record import Record
from chainstay.runs.control import Runs
from chainstay.runs.handle import View, read_record


async def parent_of(runs: Runs, view: View) -> str | None:
    if not (view.run and view.run.options.depth):
        return None
    found = await describe(runs.client, view.record.id)
    return found.parent_id if found else None


async def outermost(runs: Runs, view: View) -> str:
    """The run that takes the decisions for this one. A sub-flow may be suspended, and then hears none."""
    return await outermost_id(runs.client, view.run) if view.run else view.record.id


async def sub_flows_of(runs: Runs, view: View, limit: int) -> list[Record]:
    """The open ones first, with those that `notify` or an agent started."""
    query = f"ParentWorkflowId = {json.dumps(view.record.id, ensure_ascii=False)}"
    found: dict[str, Record] = {}
    async for each in runs.client.list_workflows(query, limit=limit, page_size=limit):
        if is_sub_flow(each) and each.id not in found:
            found[each.id] = (await read_record(each))[0]
    return list(found.values())
