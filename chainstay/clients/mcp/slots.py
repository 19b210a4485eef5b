"""The bound on one endpoint's sessions and processes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

PATIENCE_SECONDS = 5.0
# A session between two steps of a busy run is not idle, and evicting it would only start a round of evictions.
IDLE_SECONDS = 2.0


class Holder(Protocol):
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
        latest = time.monotonic() - IDLE_SECONDS
        idle = [each for each in self._holders - self._leaving if each.idle_since and each.idle_since <= latest]
        if idle:
            victim = min(idle, key=lambda each: (each.has_question, each.idle_since))
            self._leaving.add(victim)
            victim.close()
