"""How many calls one worker has in flight on a connection, over all its runs."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

from chainstay.clients.mcp.slots import Queued
from chainstay.connections.places import Places
from chainstay.connections.resolve import ResolvedConnection
from chainstay.flow.step import Step
from chainstay.nodes.mcp_call import McpCall

_CHECK_SECONDS = 0.1


class Concurrency:
    """Lets calls through in the order in which they came."""

    def __init__(self) -> None:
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
        if not limit:
            yield
            return
        with self.ask(*limit) as place:
            while not (await asyncio.wait([place], timeout=_CHECK_SECONDS))[0]:
                await queued()
            yield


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
