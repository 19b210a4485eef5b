"""Format 1 kept a pause as an open workflow. It gets a schedule beside it.

The workflow stays until the pause is changed, since workers of other task queues may still go by it.
"""

from contextlib import suppress

from temporalio.client import Client
from temporalio.service import RPCError

from chainstay.clients.temporal import describe_open, open_on
from chainstay.connections.pause import PAUSE, read_pause, set_pause


async def upgrade_pauses(client: Client) -> None:
    async for found in open_on(client, PAUSE):
        await _upgrade(client, found.id.removeprefix(f"{PAUSE}/"))


async def end_old_pause(client: Client, name: str) -> None:
    """Comes before a pause is changed, or the next worker to start would bring the old one back."""
    if await _upgrade(client, name):
        with suppress(RPCError):  # Someone else was quicker.
            await client.get_workflow_handle(f"{PAUSE}/{name}").terminate(reason="The pause is now a schedule.")


async def _upgrade(client: Client, name: str) -> bool:
    old = await describe_open(client, f"{PAUSE}/{name}")
    if old and not await read_pause(client, name):
        await set_pause(client, name, "all" if old.workflow_type == PAUSE else "writes")
    return old is not None
