"""Marks a run's blobs with the Temporal that knows the run, since several may share one store."""

from weakref import WeakKeyDictionary

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client

from chainstay.storage.blobs import Blobs

MARKER = "temporal-"
_names: WeakKeyDictionary[Client, str] = WeakKeyDictionary()


async def marker_name(client: Client) -> str:
    """From the namespace's id, which differs between servers where its name and address may not."""
    if client not in _names:
        request = DescribeNamespaceRequest(namespace=client.namespace)
        found = await client.workflow_service.describe_namespace(request, retry=True)
        _names[client] = MARKER + found.namespace_info.id
    return _names[client]


async def mark_journal(client: Client, blobs: Blobs, journal: str, workflow_id: str) -> None:
    """Lets `prune` remove the journal once this namespace has forgotten the workflow. One with no marker is kept."""
    await blobs.put(f"{journal}/{await marker_name(client)}", workflow_id.encode(), sync=False)
