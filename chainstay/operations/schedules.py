"""Temporal Schedules that start flows."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import BaseModel
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionExecutionStartWorkflow,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleIntervalSpec,
    ScheduleOverlapPolicy,
    SchedulePolicy,
    ScheduleSpec,
)
from temporalio.service import RPCError, RPCStatusCode

from chainstay.clients.temporal import is_missing
from chainstay.engine.catch_up import LEAST_CATCH_UP_WINDOW, SCHEDULE_MEMO
from chainstay.errors import ChainstayError, suggest
from chainstay.operations.cron import Cron, find_zone
from chainstay.protocol.record import Message, Wait
from chainstay.runs.control import TASK_TIMEOUT, Runs

_LISTED_SECONDS = 5.0


class Timetable(Message):
    """A schedule as it was asked for. Temporal keeps a cron expression only as a calendar."""

    flow: str
    cron: str | None = None
    every: float | None = None
    timezone: str = "UTC"
    overlap: bool = False


class HeldUp(BaseModel):
    run: str
    waiting: list[Wait]


class Scheduled(Timetable):
    id: str
    paused: bool
    next_run_at: datetime | None
    last_run: str | None
    running: list[str]
    skipped: int
    """How many starts were left out because the run before had not ended."""
    held_up_by: HeldUp | None


def build(schedule_id: str, timetable: Timetable, given: Any, task_queue: str) -> Schedule:
    zone = find_zone(timetable.timezone)
    if timetable.cron is not None:
        cron = Cron(timetable.cron, zone, datetime.now(UTC))
        spec, gap = cron.spec(), cron.shortest_gap()
    elif timetable.every and timetable.every >= 1 and not timetable.every % 1:
        gap = timedelta(seconds=timetable.every)
        spec = ScheduleSpec(intervals=[ScheduleIntervalSpec(gap)])
    else:
        raise ChainstayError("invalid_input", "--every takes a whole number of seconds, such as 30s, 10m or 1d.")
    action = ScheduleActionStartWorkflow(
        timetable.flow, args=[given], id=schedule_id, task_queue=task_queue, task_timeout=TASK_TIMEOUT
    )
    policy = SchedulePolicy(
        overlap=ScheduleOverlapPolicy.ALLOW_ALL if timetable.overlap else ScheduleOverlapPolicy.SKIP,
        # Back from an outage, Temporal starts each missed time in this window, which has room for only the latest.
        catchup_window=max(gap, LEAST_CATCH_UP_WINDOW),
    )
    return Schedule(action, spec, policy)


async def add(runs: Runs, schedule_id: str, timetable: Timetable, given: Any) -> Scheduled:
    schedule = build(schedule_id, timetable, given, runs.runtime.settings.task_queue)
    try:
        await runs.client.create_schedule(schedule_id, schedule, memo={SCHEDULE_MEMO: timetable})
    except ScheduleAlreadyRunningError:
        message = f"There is already a schedule {schedule_id!r}. Remove it first, or give this one another --id."
        raise ChainstayError("invalid_input", message) from None
    except RPCError as error:
        if error.status != RPCStatusCode.INVALID_ARGUMENT:
            raise
        raise ChainstayError("invalid_input", f"Temporal refused the schedule: {error.message.rstrip('.')}.") from None
    added = await _describe(runs, schedule_id)
    if added is None:
        raise ChainstayError("invalid_input", f"The schedule {schedule_id!r} was removed as soon as it was added.")
    with suppress(TimeoutError):  # The list lags, and the next command may well be `schedule list`.
        async with asyncio.timeout(_LISTED_SECONDS):
            while schedule_id not in await _ids(runs.client):
                await asyncio.sleep(0.1)
    return added


async def all_schedules(runs: Runs) -> list[Scheduled]:
    found = [await _describe(runs, schedule_id) for schedule_id in await _ids(runs.client)]
    return [each for each in found if each]


async def remove(runs: Runs, schedule_id: str) -> Scheduled:
    """Runs that it has started carry on."""
    found = await _describe(runs, schedule_id)
    if found is None:
        known = suggest(schedule_id, [each.id for each in await all_schedules(runs)], "schedules")
        raise ChainstayError("invalid_input", f"There is no schedule {schedule_id!r}. {known}")
    await runs.client.get_schedule_handle(schedule_id).delete()
    return found


async def _ids(client: Client) -> list[str]:
    listed = await client.list_schedules()
    return sorted([each.id async for each in listed if SCHEDULE_MEMO in each.raw_entry.memo.fields])


async def _describe(runs: Runs, schedule_id: str) -> Scheduled | None:
    """None if there is no such schedule of Chainstay's. The namespace may hold other people's."""
    try:
        found = await runs.client.get_schedule_handle(schedule_id).describe()
    except RPCError as error:
        if is_missing(error):
            return None
        raise
    timetable = await found.memo_value(SCHEDULE_MEMO, None, type_hint=Timetable)
    if timetable is None:
        return None
    info = found.info
    running, recent = _run_ids(info.running_actions), _run_ids([each.action for each in info.recent_actions])
    records = [(await runs.get(run_id).view()).record for run_id in running if await runs.get(run_id).exists()]
    held = (HeldUp(run=record.id, waiting=record.waiting) for record in records if record.waiting)
    return Scheduled(
        **timetable.model_dump(),
        id=schedule_id,
        paused=found.schedule.state.paused,
        next_run_at=next(iter(info.next_action_times), None),
        last_run=recent[-1] if recent else None,
        running=[record.id for record in records if record.status in ("running", "waiting")],
        skipped=info.num_actions_skipped_overlap,
        held_up_by=None if timetable.overlap else next(held, None),
    )


def _run_ids(actions: Iterable[object]) -> list[str]:
    return [each.workflow_id for each in actions if isinstance(each, ScheduleActionExecutionStartWorkflow)]
