"""What Temporal's list of workflows says about runs. It needs no worker, and may be a moment behind."""

from temporalio.client import Client, WorkflowExecution

from chainstay.clients.temporal import open_on
from chainstay.protocol.messages import Run
from chainstay.runs.handle import read_record


async def run_of(found: WorkflowExecution) -> Run | None:
    """None for a workflow that is not a run, or that no worker has begun."""
    return (await read_record(found))[1].run


async def count_waiting(client: Client, task_queue: str) -> int:
    """The runs that wait for a person. A sub-flow's waits are its parent's too, so it is not counted."""
    count = 0
    async for found in open_on(client, task_queue):
        record, header = await read_record(found)
        count += bool(record.waiting and header.run and not header.run.options.depth)
    return count
