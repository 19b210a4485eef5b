"""An activity's heartbeats, and the fence that keeps a worker from sending once Temporal has given it up."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.client import AsyncActivityCancelledError
from temporalio.service import RPCError, RPCStatusCode

from chainstay.protocol.messages import HEARTBEAT_SECONDS

_TICK = 0.1
_TICKS_PER_BEAT = 3
_LEASE = HEARTBEAT_SECONDS / 2
"""For this long after Temporal confirms the attempt, no other can have started."""
_CONFIRM_TIMEOUT = timedelta(seconds=2)


class Heartbeat:
    def __init__(self, flush: Callable[[], Awaitable[None]]) -> None:
        self._flush = flush
        self._info = activity.info()
        self.local = self._info.is_local
        self.progress: dict[str, Any] = {}
        self.stale = False
        self.cancelled = False
        self._confirmed = self._info.started_time.timestamp()  # The task may have sat in a stalled worker.
        self._last_beat = time.time()
        self._stalls = 0
        self._calls: list[int] = []
        self._next: asyncio.Task[bool] | None = None
        self._turn = asyncio.Lock()

    @property
    def stopping(self) -> bool:
        """No new call may start."""
        return self.stale or self.cancelled or activity.is_worker_shutdown()

    @property
    def fresh(self) -> bool:
        # The wall clock, since the monotonic one stands still while a machine sleeps.
        return self.local or 0 <= time.time() - self._confirmed < _LEASE

    def stall_check(self) -> Callable[[], bool]:
        """Gives a function that says whether the process has stood still at any time since now."""
        before = self._stalls
        return lambda: (self._stalls > before or self._is_late()) and not self.fresh

    def _is_late(self) -> bool:
        return time.time() - self._last_beat > _LEASE

    async def beat(self) -> None:
        while True:
            await asyncio.sleep(_TICK * _TICKS_PER_BEAT)
            if self._is_late():
                self._stalls += 1
            self._last_beat = time.time()
            if not self.local:
                activity.heartbeat(self.progress)

    async def keep_flushing(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            await self._flush()

    async def fence(self, *calls: int) -> bool:
        """Stores the journal, then has Temporal confirm that this attempt still stands. Callers share one round."""
        self._calls += calls
        self._next = self._next or asyncio.create_task(self._confirm())
        return await asyncio.shield(self._next)

    async def _confirm(self) -> bool:
        async with self._turn:
            self._next = None
            calls, self._calls = self._calls, []
            await self._flush()
            started = time.time()
            try:
                handle = activity.client().get_async_activity_handle(task_token=self._info.task_token)
                await handle.heartbeat({**self.progress, "sending": calls}, rpc_timeout=_CONFIRM_TIMEOUT)
            except AsyncActivityCancelledError:
                self.cancelled = True
                return False
            except RPCError as error:
                self.stale = self.stale or error.status == RPCStatusCode.NOT_FOUND
                return False
            self._confirmed = started
            return True
