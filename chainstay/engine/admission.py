"""Paces the work that a worker takes from Temporal. What it leaves there costs nothing, and cannot time out."""

import asyncio
import time
from collections.abc import Callable

from cachetools import TTLCache
from temporalio.worker import (
    CustomSlotSupplier,
    FixedSizeSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
    WorkerTuner,
)

MOST_ACTIVITIES = 1000
MOST_WORKFLOW_TASKS = 500
"""Activities mostly wait on a server. So does a workflow task, for a local one."""
_OTHER_TASKS = FixedSizeSlotSupplier(100)
_QUEUED_SECONDS = 1.0
_SHORT_QUEUE = 16
_PAUSE_FOR_EACH_QUEUED = 0.004
_LEAST_PAUSE, _LONGEST_PAUSE = 0.005, 1.0
_TURNS = 4


class Admission:
    """A worker pauses before it takes a new run, for longer the busier it is and the more of its calls queue.

    It never stops, since the runs that it has may need a sub-flow that is further back in the same queue.
    """

    def __init__(self) -> None:
        self._queued: TTLCache[object, None] = TTLCache(10 * MOST_ACTIVITIES, ttl=_QUEUED_SECONDS)
        self._queue = (0, 0.0)
        """Its length, and when that was counted. The SDK's threads read this."""

    def note_queued(self, activity: object) -> None:
        """An activity says this a few times a second while it waits for a session, a place or memory."""
        self._queued[activity] = None
        self._queue = (len(self._queued), time.monotonic())

    def tuner(self) -> WorkerTuner:
        return WorkerTuner.create_composite(
            workflow_supplier=_PacedSlots(MOST_WORKFLOW_TASKS, self._pause_for_queues),
            activity_supplier=_PacedSlots(MOST_ACTIVITIES, lambda: 0),
            local_activity_supplier=_OTHER_TASKS,
            nexus_supplier=_OTHER_TASKS,
        )

    def _pause_for_queues(self) -> float:
        length, counted = self._queue
        is_current = time.monotonic() - counted < _QUEUED_SECONDS
        return max(length - _SHORT_QUEUE, 0) * _PAUSE_FOR_EACH_QUEUED if is_current else 0


class _PacedSlots(CustomSlotSupplier):
    """The SDK asks for a slot before each poll. Only `reserve_slot` is called on the event loop."""

    def __init__(self, most: int, more_pause: Callable[[], float]) -> None:
        self._most = most
        self._more_pause = more_pause
        self._given: set[SlotPermit] = set()
        self._one_at_a_time = asyncio.Lock()
        self._pausing = False

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        if not ctx.is_sticky:  # A sticky poll brings only runs that this worker has begun.
            async with self._one_at_a_time:
                await self._pause()
        while len(self._given) >= self._most:
            await asyncio.sleep(_LEAST_PAUSE)
        return self._permit()

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        """For work that would skip the queue: a run started in this process, or a begun run's next activity."""
        must_queue = ctx.slot_type == "workflow" and (self._pausing or self._more_pause())
        return None if must_queue or len(self._given) >= self._most else self._permit()

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        pass

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        self._given.discard(ctx.permit)

    def _permit(self) -> SlotPermit:
        self._given.add(permit := SlotPermit())
        return permit

    async def _pause(self) -> None:
        began = time.monotonic()
        await asyncio.sleep(0)  # One turn of the loop takes as long as there is work on it.
        pause = _TURNS * (time.monotonic() - began) + self._more_pause()
        if pause > _LEAST_PAUSE:
            self._pausing = True
            try:
                await asyncio.sleep(min(pause, _LONGEST_PAUSE))
            finally:
                self._pausing = False
