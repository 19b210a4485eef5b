"""Paces the work that a worker takes from Temporal. What it leaves there costs nothing, and cannot time out."""

import asyncio
import time
from collections.abc import Callable
from typing import cast

from cachetools import TTLCache
from temporalio.worker import (
    CustomSlotSupplier,
    FixedSizeSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
    WorkerTuner,
    WorkflowSlotInfo,
)

MOST_ACTIVITIES = 1000
MOST_WORKFLOW_TASKS = 500
"""Activities mostly wait on a server. So does a workflow task, for a local one."""
_OTHER_TASKS = FixedSizeSlotSupplier(100)
_MOST_IN_HAND, _MOST_SLOW = 32, 8
_YOUNG_SECONDS = 1.0
"""An older activity is waiting on its server, and is no load. An older workflow task is on its way to a timeout."""
_QUEUED_SECONDS = 1.0
_SHORT_QUEUE = 8
_PAUSE_FOR_EACH_QUEUED = 0.02
_LEAST_PAUSE, _LONGEST_PAUSE = 0.005, 1.0
_LONGEST_STICKY_PAUSE = 0.5
"""Half the time after which Temporal takes a task off the sticky queue, and puts it behind the whole backlog."""
_TURNS = 4


class Admission:
    """A worker pauses before it takes a new run, while it has many in hand, is busy, or has steps that queue.

    It never stops, since the runs that it has may need a sub-flow that is further back in the same queue.
    """

    def __init__(self) -> None:
        self._queued: TTLCache[object, None] = TTLCache(10 * MOST_ACTIVITIES, ttl=_QUEUED_SECONDS)
        self._queue = (0, 0.0)
        """Its length, and when that was counted. The SDK's threads read this."""

    def note_queued(self, waiter: object) -> None:
        """Said a few times a second by whatever waits for a session, a place on a connection or memory."""
        self._queued[waiter] = None
        self._queue = (len(self._queued), time.monotonic())

    def tuner(self) -> WorkerTuner:
        def pause_for_runs() -> float:
            young = time.monotonic() - _YOUNG_SECONDS
            tasks = workflows.in_use.copy().values()
            in_hand = len(tasks) + sum(since > young for since in activities.in_use.copy().values())
            is_full = in_hand >= _MOST_IN_HAND or sum(since < young for since in tasks) >= _MOST_SLOW
            return _LONGEST_PAUSE if is_full else self._pause_for_queues()

        workflows = _PacedSlots(MOST_WORKFLOW_TASKS, pause_for_runs)
        activities = _PacedSlots(MOST_ACTIVITIES, lambda: 0)
        return WorkerTuner.create_composite(
            workflow_supplier=workflows,
            activity_supplier=activities,
            local_activity_supplier=_OTHER_TASKS,
            nexus_supplier=_OTHER_TASKS,
        )

    def _pause_for_queues(self) -> float:
        length, counted = self._queue
        is_current = time.monotonic() - counted < _QUEUED_SECONDS
        return max(length - _SHORT_QUEUE, 0) * _PAUSE_FOR_EACH_QUEUED if is_current else 0


class _Permit(SlotPermit):
    def __init__(self, *, sticky: bool) -> None:
        self.sticky = sticky


class _PacedSlots(CustomSlotSupplier):
    """The SDK asks for a slot before each poll. It calls only `reserve_slot` on the event loop.

    A sticky poll is for the runs that the worker has begun. But if none has a task, the server may answer it from a
    backlog of new runs. So the next one pauses too, unless a begun run's task shows that there may be more of those.
    """

    def __init__(self, most: int, pause: Callable[[], float]) -> None:
        self._most = most
        self._pause = pause
        self._given: set[SlotPermit] = set()
        self.in_use: dict[SlotPermit, float] = {}
        """The slots in use, each with the time at which it was taken."""
        self._sticky_pauses_owed = 0
        self._found_sticky_task = False

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        if not ctx.is_sticky:
            await self._give_way(lambda: _LONGEST_PAUSE)
        elif self._sticky_pauses_owed:
            await self._give_way(lambda: 0 if self._found_sticky_task else _LONGEST_STICKY_PAUSE)
            self._sticky_pauses_owed -= not self._found_sticky_task
            self._found_sticky_task = False
        while len(self._given) >= self._most:
            await asyncio.sleep(_LEAST_PAUSE)
        return self._permit(sticky=ctx.is_sticky)

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        """For work that needs no poll: a run started in this process, or a begun run's next activity."""
        if len(self._given) >= self._most or self._pause():
            return None
        self.in_use[permit := self._permit(sticky=False)] = time.monotonic()
        return permit

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        self.in_use[ctx.permit] = time.monotonic()
        if cast(_Permit, ctx.permit).sticky:
            is_begun = cast(WorkflowSlotInfo, ctx.slot_info).is_sticky
            self._found_sticky_task |= is_begun
            self._sticky_pauses_owed += not is_begun

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        self._given.discard(ctx.permit)
        self.in_use.pop(ctx.permit, None)

    def _permit(self, *, sticky: bool) -> SlotPermit:
        self._given.add(permit := _Permit(sticky=sticky))
        return permit

    async def _give_way(self, longest: Callable[[], float]) -> None:
        """The work in hand also gets a few turns of the event loop. One takes as long as there is work on it."""
        began = time.monotonic()
        await asyncio.sleep(0)
        turns = _TURNS * (time.monotonic() - began)
        while min(turns + self._pause(), longest()) - (time.monotonic() - began) > _LEAST_PAUSE:
            await asyncio.sleep(_LEAST_PAUSE)
