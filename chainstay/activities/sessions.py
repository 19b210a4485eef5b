"""Which MCP session a call uses: the shared one, or its run's own, which lives on one worker."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import TYPE_CHECKING

from chainstay.activities.call import HandBackError, Link
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.pool import Pool
from chainstay.clients.secrets import Secrets
from chainstay.flow.messages import Batch, Report
from chainstay.settings import Settings

if TYPE_CHECKING:
    from chainstay.clients.mcp.session import Session


class Sessions:
    def __init__(self, settings: Settings, secrets: Secrets, blobs: object = None) -> None:
        self._settings = settings
        self._secrets = secrets
        self.pool: Pool | None = None
        self.home = ""
        """This worker's address for runs that hold sessions here."""
        self.listen: Callable[[], Awaitable[None]] | None = None
        """Starts polling at that address, if it is not the worker's ordinary task queue."""
        self._owned: dict[str, set[Endpoint]] = {}

    async def shared(self, link: Link) -> "Session":
        return await (self.pool or await self._open()).session(link.endpoint)

    async def current(self, link: Link, batch: Batch) -> "Session":
        """The session that the run uses now, for looking at the server."""
        if self.pool and link.endpoint in self._owned.get(batch.run.root, ()):
            return await self.pool.session(link.endpoint, batch.run.root)
        return await self.shared(link)

    async def for_call(self, link: Link, batch: Batch, *, write: bool) -> "Session":
        mode = link.spec.session
        if link.endpoint not in self._owned.get(batch.run.root, ()) and (
            mode == "run" or (mode == "auto" and write and not (await self.current(link, batch)).stateless)
        ):
            # The workflow picks the worker first, or parallel branches would each open a session somewhere else.
            if batch.home != self.home:
                raise HandBackError(Report(home=await self.offer()))
            self.pool = self.pool or await self._open()
            self._owned.setdefault(batch.run.root, set()).add(link.endpoint)
        return await self.current(link, batch)

    async def offer(self) -> str:
        if self.listen:
            await self.listen()
        return self.home

    def losses(self, root: str) -> list[str]:
        return self.pool.take_losses(root) if self.pool and root in self._owned else []

    async def release(self, root: str) -> None:
        if self._owned.pop(root, None) and self.pool:
            await self.pool.release(root)

    async def close(self) -> None:
        pool, self.pool = self.pool, None
        self._owned.clear()
        if pool:
            await pool.close()

    async def _open(self) -> Pool:
        await asyncio.to_thread(import_module, "chainstay.clients.mcp.session")  # The SDK takes half a second.
        self.pool = self.pool or Pool(self._settings.private_folder(""), self._secrets.add)
        return self.pool
