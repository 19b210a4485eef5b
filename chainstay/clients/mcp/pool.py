"""A worker's MCP sessions: one shared per endpoint, and one for each run that needs its own."""

import asyncio
import time
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.slots import Queued, Slots

if TYPE_CHECKING:
    from chainstay.clients.mcp.connection import Connection
    from chainstay.clients.mcp.session import Session

SHARED_IDLE_SECONDS = 180.0


class Pool:
    def __init__(self, home: Path, on_secret: Callable[[str, str], None]) -> None:
        """`on_secret` is told a server's address and each token of its login."""
        self._home = home
        self._on_secret = on_secret
        self._sessions: dict[str | None, dict[Endpoint, Session]] = {}
        self._connections: dict[Connection, str | None] = {}
        self._slots: WeakValueDictionary[Hashable, Slots] = WeakValueDictionary()
        self._losses: dict[str, list[str]] = {}
        self._sweeper: asyncio.Task[None] | None = None

    async def session(
        self, endpoint: Endpoint, owner: str | None = None, *, run: str | None = None, queued: Queued | None = None
    ) -> "Session":
        """A connected session: the run `owner`'s own, or else the shared one. `run` is the one that asks."""
        sessions = self._sessions.setdefault(owner, {})
        session = sessions.get(endpoint)
        if session is None:
            session = sessions[endpoint] = self._create(endpoint, owner, owner or run)
        await session.open(queued)
        return session

    def holds(self, owner: str) -> bool:
        return owner in self._sessions

    def take_losses(self, owner: str) -> list[str]:
        """The connections on which `owner` has been given a new session, since this was last asked."""
        return self._losses.pop(owner, [])

    async def release(self, owner: str) -> None:
        for session in self._sessions.pop(owner, {}).values():
            session.close()
        self._losses.pop(owner, None)
        await _close([connection for connection, its_owner in self._connections.items() if its_owner == owner])

    async def close(self) -> None:
        """Does not wait for stdio servers to exit: their guards see to that."""
        if self._sweeper:
            self._sweeper.cancel()
            self._sweeper = None
        while self._sessions:
            for session in self._sessions.popitem()[1].values():
                session.close()
        connections = list(self._connections)
        await _close(connections)
        for connection in connections:
            connection.task.cancel()
        await asyncio.gather(*(connection.task for connection in connections), return_exceptions=True)

    def _create(self, endpoint: Endpoint, owner: str | None, run: str | None) -> "Session":
        # The SDK takes half a second to import, which a flow without MCP steps should not pay.
        from chainstay.clients.mcp.connection import Connection
        from chainstay.clients.mcp.oauth import Credentials
        from chainstay.clients.mcp.session import Session

        credentials = Credentials(endpoint, self._home, partial(self._on_secret, endpoint.url or ""))
        together = (endpoint.declared_as or endpoint, endpoint.max_sessions, endpoint.rejoins)
        slots = self._slots.setdefault(together, Slots(endpoint.max_sessions))
        self._sweeper = self._sweeper or asyncio.create_task(self._sweep())

        def connect() -> Connection:
            connection = Connection(endpoint, slots, credentials, shared=owner is None, run=run)
            self._connections[connection] = owner
            connection.task.add_done_callback(lambda _: self._connections.pop(connection))
            return connection

        def on_loss() -> None:
            if owner is not None and endpoint.name not in self._losses.setdefault(owner, []):
                self._losses[owner].append(endpoint.name)

        return Session(endpoint, connect, on_loss, self.session)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SHARED_IDLE_SECONDS / 6)
            latest = time.monotonic() - SHARED_IDLE_SECONDS
            for connection, owner in self._connections.items():
                since = connection.idle_since
                if owner is None and since and since < latest and not connection.has_question:
                    connection.close()
            shared = self._sessions.get(None, {})
            for endpoint, session in list(shared.items()):
                if not (session.connection and session.connection.usable):
                    del shared[endpoint]


async def _close(connections: "list[Connection]") -> None:
    for connection in connections:
        connection.close()
    for connection in connections:
        await connection.closed.wait()
