"""Extends the timeouts of calls in flight by any time for which the worker's event loop stood still."""

import asyncio

_TICK_SECONDS = 0.1
_LATE_SECONDS = 0.2


class Deadlines:
    """Without this, a write whose answer lies unread at the socket would time out and be in doubt."""

    def __init__(self) -> None:
        self._running: set[asyncio.Timeout] = set()
        self._ticking: asyncio.TimerHandle | None = None

    def add(self, deadline: asyncio.Timeout) -> None:
        self._running.add(deadline)
        if self._ticking is None:
            self._set_tick()

    def remove(self, deadline: asyncio.Timeout) -> None:
        self._running.remove(deadline)

    def _set_tick(self) -> None:
        loop = asyncio.get_running_loop()
        # A callback and not a task, so that after a stall it runs before the timeouts that fell due in it.
        self._ticking = loop.call_later(_TICK_SECONDS, self._tick, loop.time() + _TICK_SECONDS)

    def _tick(self, due: float) -> None:
        late, self._ticking = asyncio.get_running_loop().time() - due, None
        for deadline in self._running if late > _LATE_SECONDS else ():
            if (when := deadline.when()) is not None and not deadline.expired():
                deadline.reschedule(when + late)
        if self._running:
            self._set_tick()
