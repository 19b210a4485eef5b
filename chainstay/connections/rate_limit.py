"""Rate limits on one worker. A limiter workflow grants it slots, each of which is the right to send one call."""

import asyncio
import logging
import math
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

from temporalio.client import Client, WithStartWorkflowOperation, WorkflowHistoryEventFilterType
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import TemporalError

from chainstay.connections.resolve import ResolvedConnection
from chainstay.flow.connection import RateLimit
from chainstay.protocol.limiter import LIMITER, RUN_SECONDS, Grant, Request, Schedule

log = logging.getLogger(__name__)

_PACE = 0.97
"""A little under the limit, so that the network's jitter does not carry a call over it."""
_SLACK = 0.025
"""How late a timer may be without losing its slot."""
_AT_ONCE = 0.001
_BLOCK_SECONDS = 0.25
_DEMAND_SECONDS = 0.5
_PATIENCE = 0.5
"""A call that has waited this long goes back to see whether it is paused or stopped."""
_RPC_TIMEOUT = timedelta(seconds=10)
_TASK_TIMEOUT = timedelta(seconds=5)
"""How long the limiter waits for a worker that died while running it. It must exceed a round trip to Temporal."""


class RateLimits:
    """When this worker may call each connection, by its `rate_limit` and by the 429s that it has answered."""

    def __init__(self) -> None:
        self.join_limiters: Callable[[], Awaitable[Client]] | None = None
        """Has this worker help to run the limiters, and gives the client that reaches them."""
        self.share_hold: Callable[[str, float], None] | None = None
        """Calls `hold_until` in the worker's other processes."""
        self._held_until: dict[str, float] = {}
        self._shares: dict[tuple[str, float, int], RateLimitShare] = {}

    async def delay(self, connection: ResolvedConnection) -> float:
        """0 if a call may be entered in the journal now; otherwise how long to wait before asking again."""
        if held := self._held(connection):
            return held
        return 0 if not connection.spec.rate_limit or await (await self._share(connection)).reserve() else _AT_ONCE

    async def depart(self, connection: ResolvedConnection) -> bool:
        """The last wait before sending, which spreads out calls that were entered in the journal together."""
        on_time = not connection.spec.rate_limit or await (await self._share(connection)).depart()
        return on_time and not self._held(connection)

    async def slow_down(self, connection: ResolvedConnection, seconds: float) -> None:
        """The server answered 429."""
        self.hold_until(connection.key, until := time.monotonic() + seconds)
        if self.share_hold:
            self.share_hold(connection.key, until)
        if connection.spec.rate_limit:
            await (await self._share(connection)).hold(seconds)

    def hold_until(self, key: str, until: float) -> None:
        """By the monotonic clock, which a machine's processes share."""
        self._held_until[key] = max(until, self._held_until.get(key, until))

    async def close(self) -> None:
        shares, self._shares = self._shares, {}
        for share in shares.values():
            await share.close()

    def _held(self, connection: ResolvedConnection) -> float:
        return max(0.0, self._held_until.get(connection.key, 0) - time.monotonic())

    async def _share(self, connection: ResolvedConnection) -> "RateLimitShare":
        limit = connection.spec.rate_limit
        assert limit and self.join_limiters
        name = (connection.key, limit.per_second, limit.burst)
        if name not in self._shares:
            self._shares.setdefault(name, RateLimitShare(await self.join_limiters(), connection.key, limit))
        return self._shares[name]


class RateLimitShare:
    """This worker's slots on one connection. A call reserves one, is entered in the journal, and departs in it."""

    def __init__(self, client: Client, key: str, limit: RateLimit) -> None:
        self._client = client
        self._id = f"{LIMITER}/{key}"
        self._burst = limit.burst
        self._interval = 1 / (limit.per_second * _PACE)
        self._open_for = (limit.burst - 1) * self._interval + max(_SLACK, (1 - _PACE) * self._interval)
        self._per_second = limit.per_second
        self._fetch_time = 0.0
        """How long the last request for slots took. A block must last until the next one has come."""
        self._slots: deque[float] = deque()
        """When each opens, on this machine's monotonic clock."""
        self._reserved: WeakKeyDictionary[Any, tuple[float, float]] = WeakKeyDictionary()
        self._recent: deque[float] = deque()
        self._line = asyncio.Lock()
        self._entering_time = 0.0
        self._round_trip = 0.0
        self._clock_offset = -math.inf
        self._ask_at = 0.0
        self._newest = (math.nan, math.nan)
        """The last slot that was granted, on this machine's clock and on Temporal's."""
        self._unused: float | None = None
        self._fetching: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None

    @property
    def _block(self) -> int:
        return math.ceil(self._per_second * max(_BLOCK_SECONDS, self._fetch_time))

    async def reserve(self) -> bool:
        slot = await self._next_slot(self._entering_time + _SLACK)
        if slot is not None:
            self._reserved[asyncio.current_task()] = (slot, time.monotonic())
        return slot is not None

    async def depart(self) -> bool:
        """Waits for this task's slot, or for another close by if that has passed. False if there is none."""
        task = asyncio.current_task()
        if task in self._reserved:
            slot, since = self._reserved[task]
            self._entering_time = _allowance(self._entering_time, time.monotonic() - since)
            if (early := slot - time.monotonic()) > 0:
                await asyncio.sleep(early)
            if self._reserved.pop(task, None) and time.monotonic() <= slot + self._open_for:
                return True
            self._missed(slot)
        return await self._next_slot(0) is not None

    async def hold(self, seconds: float) -> None:
        """Stops every worker's calls for this long."""
        self._drop(time.monotonic() + seconds)
        try:
            await self._client.start_workflow(
                LIMITER, Schedule(), start_signal="hold", start_signal_args=[seconds], **self._options()
            )
        except TemporalError as error:
            log.warning("Other workers could not be told of a 429 on %s: %s", self._id, error)

    async def close(self) -> None:
        tasks = [task for task in (self._fetching, self._watching) if task and task.cancel()]
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _next_slot(self, ahead: float) -> float | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE), self._line:
                while True:
                    now = time.monotonic()
                    while self._slots and now > self._slots[0] + self._open_for:
                        self._missed(self._slots.popleft())
                    if self._slots and self._slots[0] <= now + ahead:
                        return self._take(now)
                    if self._slots or now < self._ask_at:
                        await asyncio.sleep((self._slots[0] - ahead if self._slots else self._ask_at) - now)
                    else:
                        await asyncio.shield(self._refill(self._round_trip + self._entering_time))
        return None

    def _take(self, now: float) -> float:
        slot = self._slots.popleft()
        self._recent.append(now)
        # Steady demand is met ahead of time. A lone call takes no slot that it will not use.
        if len(self._slots) < min(self._demand() // 2, self._block) and now >= self._ask_at:
            self._refill(0)
        return slot

    def _missed(self, slot: float) -> None:
        """Hands the newest missed slot back, or under a slow limit one late timer would cost a whole interval."""
        if slot == self._newest[0]:
            self._unused, self._ask_at = self._newest[1], 0

    def _demand(self) -> int:
        while self._recent and self._recent[0] < time.monotonic() - max(_DEMAND_SECONDS, 3 * self._fetch_time):
            self._recent.popleft()
        return len(self._recent)

    def _refill(self, lead: float) -> "asyncio.Task[None]":
        if self._fetching is None or self._fetching.done():
            self._fetching = asyncio.create_task(self._fetch(lead))
        return self._fetching

    async def _fetch(self, lead: float) -> None:
        count = min(max(self._demand(), 1), self._block)
        request = Request(interval=self._interval, burst=self._burst, count=count, lead=lead, unused=self._unused)
        self._unused = None
        start: WithStartWorkflowOperation[Any, None] = WithStartWorkflowOperation(
            LIMITER, Schedule(), id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING, **self._options()
        )
        sent = time.monotonic()
        try:
            grant: Grant = await self._client.execute_update_with_start_workflow(
                "take", request, start_workflow_operation=start, result_type=Grant, rpc_timeout=_RPC_TIMEOUT
            )
        except TemporalError as error:
            if not isinstance(error.__cause__, asyncio.CancelledError):  # The SDK wraps the cancel from `close`.
                log.warning("Calls wait, because %s did not answer: %s", self._id, error)
            self._ask_at = time.monotonic() + 1
            return
        answered = time.monotonic()
        self._fetch_time = answered - sent
        # The limiter read its clock between the two, so no machine's own clock needs to be right.
        self._clock_offset = min(max(self._clock_offset, grant.now - answered), grant.now - sent)
        self._round_trip = _allowance(self._round_trip, answered + self._clock_offset - grant.now)
        first = grant.first - self._clock_offset
        self._slots.extend(first + number * self._interval for number in range(grant.count))
        if grant.count:
            self._newest = (self._slots[-1], grant.first + (grant.count - 1) * self._interval)
        elif self._unused is None:
            self._ask_at = first - lead - random.uniform(0.5, 1.5)  # At random, so that no worker is always second.
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._watch(grant.run_id))

    async def _watch(self, run_id: str) -> None:
        """Hears of another worker's 429 at once: the limiter continues as new, with the hold in its input."""
        with suppress(TemporalError):
            while run_id:
                ends = self._client.get_workflow_handle(self._id, run_id=run_id).fetch_history_events(
                    wait_new_event=True, event_filter_type=WorkflowHistoryEventFilterType.CLOSE_EVENT
                )
                renewal = (await anext(ends)).workflow_execution_continued_as_new_event_attributes
                for schedule in await self._client.data_converter.decode(renewal.input.payloads, [Schedule]):
                    self._drop(schedule.held_until - self._clock_offset)
                run_id = renewal.new_execution_run_id

    def _drop(self, until: float) -> None:
        self._slots = deque(slot for slot in self._slots if slot >= until)
        for task in [task for task, (slot, _) in self._reserved.items() if slot < until]:
            del self._reserved[task]

    def _options(self) -> dict[str, Any]:
        run_timeout = timedelta(seconds=RUN_SECONDS)
        return {"id": self._id, "task_queue": LIMITER, "task_timeout": _TASK_TIMEOUT, "run_timeout": run_timeout}


def _allowance(so_far: float, took: float) -> float:
    """The time to allow for something. It rises at once and falls slowly."""
    return min(max(1.5 * took, 0.9 * so_far), 1.0)
