"""Everything that Temporal and the blob store hold of a run, for searching."""

from temporalio.api.enums.v1 import EventType


async def history_bytes(client, run_id):
    """The history and description of a run and of its sub-flows. Unencrypted payloads appear in it as they are."""
    handle = client.get_workflow_handle(run_id)
    found = (await handle.describe()).raw_description.SerializeToString()
    for event in (await handle.fetch_history()).events:
        found += event.SerializeToString()
        if event.event_type == EventType.EVENT_TYPE_CHILD_WORKFLOW_EXECUTION_STARTED:
            child = event.child_workflow_execution_started_event_attributes.workflow_execution
            found += await history_bytes(client, child.workflow_id)
    return found


def blob_bytes(project):
    return b"".join(path.read_bytes() for path in (project.settings.home / "blobs").rglob("*") if path.is_file())
