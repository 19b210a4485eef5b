"""Queues for a limited number of places, given out in the order in which they were asked for."""

import asyncio
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary


class Places:
    def __init__(self) -> None:
        self._queues: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    @contextmanager
    def ask(self, key: Hashable, limit: int) -> Iterator["asyncio.Future[bool]"]:
        """The future is done once the place is granted. Leaving gives up the place, or the wait for it."""
        queue = self._queues.setdefault((key, limit), asyncio.Semaphore(limit))
        place: asyncio.Future[bool] = asyncio.create_task(queue.acquire())
        try:
            yield place
        finally:
            if not place.cancel():
                queue.release()
