"""How many calls are in flight on a connection, over all of a worker's runs."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import cached_property
from pathlib import Path

from chainstay.clients.mcp.slots import Queued
from chainstay.connections.file_lock import file_lock
from chainstay.connections.places import Places
from chainstay.connections.resolve import ResolvedConnection
from chainstay.flow.step import Step
from chainstay.json_values import digest, dumps
from chainstay.nodes.mcp_call import McpCall
from chainstay.settings import Settings

_CHECK_SECONDS = 0.1


class Concurrency:
    """Lets calls through in the order in which they came."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.ask = Places().ask
        """In a worker with several processes, it is replaced by one that they share."""

    @asynccontextmanager
    async def turn(
        self,
        connection: ResolvedConnection | None,
        step: Step,
        queued: Queued,
        *,
        write: bool,
    ) -> AsyncIterator[None]:
        """Holds a place for one call."""
        limit = connection and _limit(connection, step, write=write)
        if not (connection and limit):
            yield
            return
        with self.ask(*limit) as place:
            while not (await asyncio.wait([place], timeout=_CHECK_SECONDS))[0]:
                await queued()
            # Other workers on this machine start the same stdio server, on the same files.
            patience = step.timeout or connection.spec.timeout
            async with nullcontext() if connection.spec.concurrency else self._lock(limit[0], queued, patience):
                yield

    def _lock(self, server: Hashable, queued: Queued, patience: float) -> AbstractAsyncContextManager[None]:
        name = digest(dumps(server))[:4]  # Short, since data may make a server of each row, and the files stay.
        return file_lock(self._locks / name, queued, patience)

    @cached_property
    def _locks(self) -> Path:
        return self._settings.private_folder("locks")


def _limit(connection: ResolvedConnection, step: Step, *, write: bool) -> tuple[Hashable, int] | None:
    """Which calls count together, and how many of them may be in flight."""
    if connection.spec.concurrency:
        return connection.key, connection.spec.concurrency
    server = connection.endpoint
    overlaps = isinstance(step, McpCall) and "concurrency" in step.model_fields_set and step.concurrency > 1
    if write and server.command and not overlaps:
        # Many such servers load a file, change it and save it, with no lock. Each run's process has the same file.
        return (server.command, server.args, server.env, server.cwd), 1
    return None
