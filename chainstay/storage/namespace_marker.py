"""Marks a run's blobs with the Temporal that knows the run, since several may share one store."""

from weakref import WeakKeyDictionary

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client

from chainstay.storage.blobs import Blobs

STAMP = "temporal-"
_names: WeakKeyDictionary[Client, str] = WeakKeyDictionary()


async def stamp_name(client: Client) -> str:
    """From the namespace's id, which differs between servers where its name and address may not."""
    if client not in _names:
        request = DescribeNamespaceRequest(namespace=client.namespace)
        found = await client.workflow_service.describe_namespace(request, retry=True)
        _names[client] = STAMP + found.namespace_info.id
    return _names[client]


async def stamp(client: Client, blobs: Blobs, journal: str, workflow_id: str) -> None:
    """Lets `prune` remove the journal once this namespace has forgotten the workflow. One with no stamp is kept."""
    await blobs.put(f"{journal}/{await stamp_name(client)}", workflow_id.encode())
