"""A run's activities as Temporal's history has them, local ones included."""

import json
import uuid
from dataclasses import dataclass

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest


@dataclass
class Activity:
    name: str
    summary: str
    local: bool
    attempt: int = 1
    failure: str | None = None
    last_failure: str | None = None
    timeout: float | None = None
    most_attempts: int | None = None


async def activities(client, run_id):
    found = {}
    for event in (await client.get_workflow_handle(run_id).fetch_history()).events:
        kind = event.WhichOneof("attributes")
        about, summary = getattr(event, kind), json.loads(event.user_metadata.summary.data or '""')
        if kind == "activity_task_scheduled_event_attributes":
            found[event.event_id] = Activity(about.activity_type.name, summary, local=False)
            found[event.event_id].timeout = about.start_to_close_timeout.ToSeconds()
            found[event.event_id].most_attempts = about.retry_policy.maximum_attempts
        elif kind == "activity_task_started_event_attributes":
            found[about.scheduled_event_id].attempt = about.attempt
            found[about.scheduled_event_id].last_failure = about.last_failure.application_failure_info.type or None
        elif kind == "activity_task_failed_event_attributes":
            found[about.scheduled_event_id].failure = about.failure.application_failure_info.type
        elif kind == "marker_recorded_event_attributes" and "data" in about.details:
            data = json.loads(about.details["data"].payloads[0].data)
            failure = about.failure.application_failure_info.type or None
            found[event.event_id] = Activity(data["activity_type"], summary, True, data["attempt"], failure)
    return list(found.values())


async def calls(client, run_id):
    return [each for each in await activities(client, run_id) if each.name == "mcp_call"]


async def reset(client, run_id):
    """As `temporal workflow reset --type FirstWorkflowTask`. False if no worker has finished a task of it yet."""
    handle = client.get_workflow_handle(run_id)
    execution = WorkflowExecution(workflow_id=run_id, run_id=(await handle.describe()).run_id)
    async for event in client.get_workflow_handle(run_id, run_id=execution.run_id).fetch_history_events():
        if event.HasField("workflow_task_completed_event_attributes"):
            request = ResetWorkflowExecutionRequest(
                namespace=client.namespace,
                workflow_execution=execution,
                reason="test",
                workflow_task_finish_event_id=event.event_id,
                request_id=str(uuid.uuid4()),
            )
            await client.workflow_service.reset_workflow_execution(request)
            return True
    return False
