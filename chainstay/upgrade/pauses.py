"""Format 1 kept a pause as an open workflow. It becomes a schedule."""

from contextlib import suppress

from temporalio.client import Client
from temporalio.service import RPCError

from chainstay.clients.temporal import describe_open, open_on
from chainstay.connections.pause import PAUSE, set_pause


async def upgrade_pauses(client: Client) -> None:
    async for found in open_on(client, PAUSE):
        if not await describe_open(client, found.id):  # The list is behind, and the pause may since have been lifted.
            continue
        await set_pause(client, found.id.removeprefix(f"{PAUSE}/"), "all" if found.workflow_type == PAUSE else "writes")
        with suppress(RPCError):  # Another worker was quicker.
            await client.get_workflow_handle(found.id).terminate(reason="The pause is now kept as a schedule.")
