"""Which MCP session a call uses: the shared one, or its run's own, which lives on one worker."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from itertools import count
from typing import TYPE_CHECKING

from temporalio import activity
from temporalio.client import Client, WorkflowFailureError
from temporalio.service import RPCError

from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.pool import Pool
from chainstay.clients.mcp.slots import Queued
from chainstay.clients.temporal import is_missing
from chainstay.clients.workflow_ids import outermost_id
from chainstay.connections.resolve import ResolvedConnection
from chainstay.protocol.batch import Batch
from chainstay.protocol.interrupts import SessionElsewhereError
from chainstay.protocol.messages import Run
from chainstay.secrets.vault import Secrets
from chainstay.settings import Settings
from chainstay.storage.blobs import Blobs

if TYPE_CHECKING:
    from chainstay.clients.mcp.session import Session


@dataclass
class _Owner:
    """A run that has sessions of its own here."""

    watcher: asyncio.Task[None]
    endpoints: set[Endpoint] = field(default_factory=set)


class Sessions:
    """One worker's MCP sessions, and the runs that they belong to."""

    def __init__(self, settings: Settings, secrets: Secrets, blobs: Blobs) -> None:
        self._settings = settings
        self._secrets = secrets
        self._blobs = blobs
        self.pool: Pool | None = None
        self.address = ""
        """This worker's address for runs that hold sessions here."""
        self.listen: Callable[[], Awaitable[None]] | None = None
        """Starts polling at that address, if it is not the worker's ordinary task queue."""
        self._owners: dict[str, _Owner] = {}

    async def shared(self, connection: ResolvedConnection) -> "Session":
        return await (self.pool or await self.open_pool()).session(connection.endpoint)

    async def for_call(self, connection: ResolvedConnection, batch: Batch, queued: Queued, *, write: bool) -> "Session":
        owner = self._owners.get(batch.run.root)
        if connection.spec.session == "run" or (owner and connection.endpoint in owner.endpoints):
            return await self._own(connection, batch, queued)
        pool = self.pool or await self.open_pool()
        session = await pool.session(connection.endpoint, run=batch.run.root, queued=queued)
        own = write and connection.spec.session == "auto" and not session.stateless
        return await self._own(connection, batch, queued) if own else session

    async def offer(self) -> str:
        if self.listen:
            await self.listen()
        return self.address

    def losses(self, root: str) -> list[str]:
        return self.pool.take_losses(root) if self.pool and root in self._owners else []

    async def release(self, root: str) -> None:
        if owner := self._owners.pop(root, None):
            if owner.watcher is not asyncio.current_task():
                owner.watcher.cancel()
            if self.pool:
                await self.pool.release(root)

    async def close(self) -> None:
        pool, self.pool = self.pool, None
        while self._owners:
            self._owners.popitem()[1].watcher.cancel()
        if pool:
            await pool.close()

    async def _own(self, connection: ResolvedConnection, batch: Batch, queued: Queued) -> "Session":
        # One worker is elected first, or parallel branches would each open a session somewhere else.
        if batch.session_worker != self.address:
            if (elected := await self._elect(batch)) != self.address:
                raise SessionElsewhereError(elected)
            batch.session_worker = elected
        pool, root = self.pool or await self.open_pool(), batch.run.root
        if root not in self._owners:
            watching = self._release_at_end(activity.client(), batch.run)
            self._owners[root] = _Owner(asyncio.create_task(watching, context=contextvars.Context()))
        self._owners[root].endpoints.add(connection.endpoint)
        return await pool.session(connection.endpoint, root, queued=queued)

    async def _elect(self, batch: Batch) -> str:
        """Picks the worker for a run's sessions: the first to offer that is not known to be gone.

        Offers go through the blob store, which is all that a run's sub-flows share.
        """
        offered = await self.offer()
        for number in count():
            key = f"{batch.run.root}/session-worker-{batch.run.generation}-{number}"
            if await self._blobs.create(key, offered.encode(), sync=False):
                break
            elected = (await self._blobs.get(key)).decode()
            if elected == offered or elected not in ("", *batch.lost_workers):
                return elected
        return offered

    async def _release_at_end(self, client: Client, run: Run) -> None:
        """A run releases its sessions itself, unless it is terminated, times out or has taken this worker for gone."""
        while True:
            try:
                with suppress(WorkflowFailureError):
                    await client.get_workflow_handle(await outermost_id(client, run)).result()
                break
            except RPCError as error:
                if is_missing(error):
                    break
                await asyncio.sleep(1)
        await self.release(run.root)

    async def open_pool(self) -> Pool:
        await asyncio.to_thread(import_module, "chainstay.clients.mcp.session")  # The SDK takes half a second.
        self.pool = self.pool or Pool(self._settings.private_folder(""), self._secrets.keep_login)
        return self.pool
