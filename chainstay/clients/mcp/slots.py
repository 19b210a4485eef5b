"""The bound on one endpoint's sessions and processes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

PATIENCE_SECONDS = 5.0
# A run that is only slow between two steps must keep its server's state. The shared session holds nobody's.
IDLE_SECONDS = 20.0
SHARED_IDLE_SECONDS = 1.0


class Holder(Protocol):
    shared: bool

    @property
    def idle_since(self) -> float | None: ...

    @property
    def has_question(self) -> bool: ...

    def close(self) -> None: ...


class Slots:
    def __init__(self, size: int) -> None:
        self._free = asyncio.Semaphore(size)
        self._holders: set[Holder] = set()
        self._leaving: set[Holder] = set()
        self._overdue = 0

    @asynccontextmanager
    async def hold(self, holder: Holder) -> AsyncIterator[None]:
        evicting = asyncio.create_task(self._make_room())
        try:
            await self._free.acquire()
        finally:
            evicting.cancel()
        self._holders.add(holder)
        try:
            yield
        finally:
            self._holders.discard(holder)
            self._leaving.discard(holder)
            self._free.release()

    async def _make_room(self) -> None:
        """Runs that each hold a slot may be waiting for one another, so waiting alone could last for ever."""
        await asyncio.sleep(PATIENCE_SECONDS)
        self._overdue += 1
        try:
            while True:
                if len(self._leaving) < self._overdue:
                    self._evict()
                await asyncio.sleep(0.25)
        finally:
            self._overdue -= 1

    def _evict(self) -> None:
        idle = [each for each in self._holders - self._leaving if _is_idle(each)]
        if idle:
            victim = min(idle, key=lambda each: (each.has_question, not each.shared, each.idle_since))
            self._leaving.add(victim)
            victim.close()


def _is_idle(holder: Holder) -> bool:
    needed = SHARED_IDLE_SECONDS if holder.shared and not holder.has_question else IDLE_SECONDS
    return holder.idle_since is not None and time.monotonic() - holder.idle_since >= needed
