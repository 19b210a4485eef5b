"""Asks a server whether it still knows a session, since many answer for a lost one as they do for a bad request."""

import asyncio
import contextvars
from collections.abc import Callable

from chainstay.clients.mcp.delivery import Delivery
from chainstay.clients.mcp.failures import StatusError, unwrapped
from chainstay.clients.mcp.peer import Peer

_PATIENCE_SECONDS = 2.0


class SessionCheck:
    def __init__(self, peer: Peer, on_gone: Callable[[], None]) -> None:
        self.gone = False
        self._peer = peer
        self._on_gone = on_gone
        self._asking: asyncio.Task[None] | None = None
        self._ignores_ping = False

    async def is_gone(self) -> bool:
        """The calls that wonder at the same time share one answer."""
        if not self.gone:
            if self._asking is None or self._asking.done():
                self._asking = asyncio.create_task(self._ask(), context=contextvars.Context())
            await asyncio.shield(self._asking)
        return self.gone

    async def _ask(self) -> None:
        """A listing confirms a refused ping, since some servers refuse or ignore every ping."""
        for method in ("tools/list",) if self._ignores_ping else ("ping", "tools/list"):
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self._peer.send(Delivery(), method, {})
                return
            except Exception as error:
                self._ignores_ping |= isinstance(error, TimeoutError)
                cause = unwrapped(error)
                if not (isinstance(cause, StatusError) and cause.may_be_lost_session):
                    return
        self.gone = True
        self._on_gone()
