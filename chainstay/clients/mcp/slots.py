"""Enforces `max_sessions`: each session or stdio process of a connection takes one slot."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from itertools import islice
from typing import Protocol
from weakref import WeakKeyDictionary

from chainstay.clients.mcp.endpoint import Endpoint

PATIENCE_SECONDS = 5.0
# A run that is only slow between two steps must keep its server's state. The shared session holds nobody's.
IDLE_SECONDS = 20.0
SHARED_IDLE_SECONDS = 1.0
_TICK_SECONDS = 0.05

Queued = Callable[[], Awaitable[None]]
"""Called now and then while a caller waits in a queue. It raises to give up."""


class Holder(Protocol):
    endpoint: Endpoint
    shared: bool
    run: str | None
    """The run that it belongs to, or that first asked for it."""

    @property
    def idle_since(self) -> float | None: ...

    @property
    def has_question(self) -> bool: ...

    def close(self) -> None: ...


class Slots:
    """Where data fills in a connection's address or token, all the endpoints that come of it share these."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._free = asyncio.Semaphore(size)
        self._holders: set[Holder] = set()
        self._leaving: set[Holder] = set()
        self._waiting: dict[Holder, float] = {}
        self._last_used: WeakKeyDictionary[asyncio.Task[object], Holder] = WeakKeyDictionary()
        self._making_room: asyncio.Task[None] | None = None

    def use(self, holder: Holder) -> None:
        """The present task may be about to call on this session, and has finished with the one before."""
        if task := asyncio.current_task():
            self._last_used[task] = holder

    @asynccontextmanager
    async def hold(self, holder: Holder) -> AsyncIterator[None]:
        self._waiting[holder] = time.monotonic()
        if self._free.locked() and (self._making_room is None or self._making_room.done()):
            self._making_room = asyncio.create_task(self._make_room())
        try:
            await self._free.acquire()
        finally:
            del self._waiting[holder]
            if self._making_room and not self._waiting:
                self._making_room.cancel()
                self._making_room = None
        self._holders.add(holder)
        try:
            yield
        finally:
            self._holders.discard(holder)
            self._leaving.discard(holder)
            self._free.release()

    async def _make_room(self) -> None:
        """Runs that each hold a slot may be waiting for one another, so waiting alone could last for ever."""
        while True:
            in_use = {holder for task, holder in self._last_used.items() if not task.done()}
            served = len(self._leaving) + self._size - len(self._holders)  # A slot just freed has yet to be taken.
            for waiter, since in islice(self._waiting.items(), served, self._size):
                staying = self._holders - self._leaving
                victims = [each for each in staying - in_use if _was_for_other_data(each, waiter)]
                if not victims and time.monotonic() - since >= PATIENCE_SECONDS:
                    victims = [each for each in staying if _is_idle(each)]
                if victims:
                    victim = min(victims, key=lambda each: (each.has_question, not each.shared, each.idle_since))
                    self._leaving.add(victim)
                    victim.close()
            await asyncio.sleep(_TICK_SECONDS)


def _was_for_other_data(holder: Holder, waiter: Holder) -> bool:
    """Such as the process for an earlier row, which need not be kept while the next row waits."""
    may_go = holder.idle_since is not None and not holder.has_question and (holder.shared or holder.run == waiter.run)
    return may_go and holder.endpoint != waiter.endpoint


def _is_idle(holder: Holder) -> bool:
    needed = SHARED_IDLE_SECONDS if holder.shared and not holder.has_question else IDLE_SECONDS
    return holder.idle_since is not None and time.monotonic() - holder.idle_since >= needed
