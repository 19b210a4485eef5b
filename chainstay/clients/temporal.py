"""What several modules ask of Temporal's client."""

import json
from collections.abc import AsyncIterator

from temporalio.api.errordetails.v1 import NamespaceNotFoundFailure
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode


def is_missing(error: RPCError) -> bool:
    """Whether the workflow or schedule does not exist. A server that is restarting may miss the whole namespace."""
    return error.status == RPCStatusCode.NOT_FOUND and not any(
        detail.Is(NamespaceNotFoundFailure.DESCRIPTOR) for detail in error.grpc_status.details
    )


async def describe(client: Client, workflow_id: str, run_id: str | None = None) -> WorkflowExecutionDescription | None:
    """None if Temporal does not know the workflow, or no longer does."""
    try:
        return await client.get_workflow_handle(workflow_id, run_id=run_id).describe()
    except RPCError as error:
        if is_missing(error):
            return None
        raise


async def describe_open(client: Client, workflow_id: str) -> WorkflowExecutionDescription | None:
    """None unless the workflow is running."""
    found = await describe(client, workflow_id)
    return found if found and found.status == WorkflowExecutionStatus.RUNNING else None


def open_on(client: Client, task_queue: str) -> AsyncIterator[WorkflowExecution]:
    """The running workflows of a task queue. Temporal's list may be a moment behind."""
    queue = json.dumps(task_queue, ensure_ascii=False)
    return client.list_workflows(f"ExecutionStatus = 'Running' AND TaskQueue = {queue}")
