"""One connection's rate limit: a workflow that hands out time slots in blocks."""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow

from chainstay.protocol.limiter import LIMITER, RUN_SECONDS, Grant, Request, Schedule

_HORIZON = 2.0
"""No block begins further ahead, so a killed worker or an edited limit wastes little."""
_LONGEST_BLOCK = (30, 15.0)
"""In slots and in seconds. Each request costs an action, so blocks grow towards this while calls keep queueing."""
_IDLE_SECONDS = 60.0
_MOST_UPDATES = 200
"""Far below Temporal's 2,000, to keep short the replay by a worker that takes over."""


@workflow.defn(name=LIMITER, sandboxed=False)
class Limiter:
    """Grants the workers their turns at one connection."""

    @workflow.init
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._updates = 0
        self._queued = 0
        """The slots granted since a worker last got one without waiting."""
        self._renew = False

    @workflow.run
    async def run(self, schedule: Schedule) -> None:
        while not self._renew:
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: self._renew, timeout=self._refill_time() + _IDLE_SECONDS)
            if not self._renew and workflow.time() > self._schedule.full_at:
                return
        workflow.continue_as_new(self._schedule, run_timeout=timedelta(seconds=self._refill_time() + RUN_SECONDS))

    @workflow.update
    def take(self, request: Request) -> Grant:
        now, schedule = workflow.time(), self._schedule
        if request.unused == schedule.last:
            schedule.last -= request.interval
        saved = (request.burst - 1) * request.interval
        first = max(schedule.last + request.interval, schedule.held_until, now + request.lead - saved)
        count = request.count if first <= now + request.lead + _HORIZON else 0
        if count:
            self._queued *= first > now + request.lead
            block = min(self._queued // 4, _LONGEST_BLOCK[0], int(_LONGEST_BLOCK[1] / request.interval))
            if block > count and workflow.patched("growing-blocks"):
                count = block
            self._queued += count
            schedule.last = first + (count - 1) * request.interval
            schedule.full_at = max(schedule.full_at, schedule.last + saved + request.interval)
        self._updates += 1
        info = workflow.info()
        times_out = info.start_time + (info.run_timeout or timedelta(seconds=RUN_SECONDS))
        self._renew |= self._updates >= _MOST_UPDATES or schedule.full_at > times_out.timestamp() - RUN_SECONDS / 2
        return Grant(now=now, first=first, count=count, run_id=info.run_id)

    @workflow.signal
    def hold(self, seconds: float) -> None:
        """The server answered 429. Every worker watches for this run's end, and so hears of it at once."""
        schedule = self._schedule
        schedule.held_until = max(schedule.held_until, workflow.time() + seconds)
        schedule.full_at = max(schedule.full_at, schedule.held_until)
        self._renew = True

    def _refill_time(self) -> float:
        return max(0.0, self._schedule.full_at - workflow.time())
