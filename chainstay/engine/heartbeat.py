"""An activity's heartbeats, and whether it may still send calls."""

import asyncio
import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.client import AsyncActivityCancelledError
from temporalio.service import RPCError, RPCStatusCode

from chainstay.protocol.batch import HEARTBEAT_SECONDS
from chainstay.protocol.interrupts import NeedsRegularActivityError

STALL_SECONDS = HEARTBEAT_SECONDS / 2
"""A process that stands still for less than this cannot have been given up by Temporal."""
BEAT_SECONDS = HEARTBEAT_SECONDS / 3
"""The longest time between two heartbeats. Temporal Cloud bills for each, and a stall must fit in what is left."""
worker_throttle: ContextVar[float] = ContextVar("worker_throttle")
"""The worker's `max_heartbeat_throttle_interval`, in seconds. Set for as long as it runs."""
_SDK_THROTTLE = 0.8 * HEARTBEAT_SECONDS
"""Unless the worker's setting is shorter, the SDK holds a heartbeat back until this long after the last."""
_TICK_SECONDS = 0.3
_LOCAL_DISTRUST = 10.0
"""For this long after a stall, the workflow task that runs a local activity may be one that has timed out."""
_CONFIRM_TIMEOUT = timedelta(seconds=10)


class StallWatch:
    """Notices when the whole process has stood still, as under SIGSTOP or on a machine that slept."""

    def __init__(self) -> None:
        self._ticked = math.inf
        self._woke = -math.inf

    async def run(self) -> None:
        try:
            while True:
                # The wall clock, since the monotonic one stands still while a machine sleeps.
                self._woke, self._ticked = self.last_stall(), time.time()
                await asyncio.sleep(_TICK_SECONDS)
        finally:
            self._ticked = math.inf

    def last_stall(self) -> float:
        """When the last stall ended.

        It also checks the clock, since a caller may wake from a stall before `run` does.
        """
        now = time.time()
        return now if now - self._ticked > STALL_SECONDS else self._woke


class Heartbeat:
    """Tells Temporal that one attempt at an activity is alive, and hears whether Temporal still wants it."""

    def __init__(self, stalls: StallWatch, details: Callable[[], dict[str, Any]]) -> None:
        self._stalls = stalls
        self._details = details
        self._info = activity.info()
        self.local = self._info.is_local
        self.given_up = False
        """Temporal has timed the attempt out. It sends nothing more, but stores the answers still to come."""
        self.cancelled = False
        self._confirmed = self._info.started_time.timestamp()  # The task may have sat in a stalled worker.
        self._confirming: asyncio.Task[None] | None = None

    @property
    def stopping(self) -> bool:
        """No new call may start."""
        return self.given_up or self.cancelled or activity.is_worker_shutdown()

    async def run(self) -> None:
        """Sends heartbeats until cancelled.

        Where a user's own worker would delay one too long, it goes straight to Temporal.
        """
        throttle, through_worker = min(worker_throttle.get(), _SDK_THROTTLE), -math.inf
        while True:
            await asyncio.sleep(_TICK_SECONDS if throttle < BEAT_SECONDS else BEAT_SECONDS)
            # Only the worker can cancel the activity, so it must hear for itself what a direct heartbeat has heard.
            unwanted = self.cancelled or self.given_up
            if throttle <= BEAT_SECONDS or time.monotonic() > through_worker + throttle or unwanted:
                activity.heartbeat(self._details())
                through_worker = time.monotonic()
            else:
                self._start_confirming()

    async def stands(self) -> bool:
        """Whether this attempt may still send calls. After a stall, it asks Temporal whether the run has gone on
        without it.

        The journal alone keeps a write from being sent twice. This keeps one from being sent for a run that has ended.
        """
        if self.local and self._stalls.last_stall() > time.time() - _LOCAL_DISTRUST:
            raise NeedsRegularActivityError
        if not self.local and self._stalls.last_stall() > self._confirmed:
            await asyncio.shield(self._start_confirming())
            return self._stalls.last_stall() <= self._confirmed and not self.stopping
        return True

    async def is_cancel_meant(self) -> bool:
        """Whether the run itself was cancelled. A local activity is also cancelled when its workflow task times out."""
        if not self.local:
            return True
        self.given_up = True  # Either way, it sends nothing more.
        run = activity.client().get_workflow_handle(self._info.workflow_id or "", run_id=self._info.workflow_run_id)
        try:
            found = await run.describe(rpc_timeout=_CONFIRM_TIMEOUT)
        except RPCError:
            return False
        return found.raw_description.workflow_extended_info.cancel_requested

    def _start_confirming(self) -> "asyncio.Task[None]":
        if self._confirming is None or self._confirming.done():
            self._confirming = asyncio.create_task(self._confirm())
        return self._confirming

    async def _confirm(self) -> None:
        asked = time.time()
        try:
            handle = activity.client().get_async_activity_handle(task_token=self._info.task_token)
            await handle.heartbeat(self._details(), rpc_timeout=_CONFIRM_TIMEOUT)
            self._confirmed = asked
        except AsyncActivityCancelledError:
            self.cancelled = True
        except RPCError as error:
            self.given_up |= error.status == RPCStatusCode.NOT_FOUND
