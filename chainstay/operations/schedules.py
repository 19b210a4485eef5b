"""Temporal Schedules that start flows."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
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

from chainstay.errors import ChainstayError, suggest
from chainstay.protocol.record import Message, Wait
from chainstay.runs.control import TASK_TIMEOUT, Runs

_MEMO = "chainstay.schedule"
_LISTED_SECONDS = 5.0


class Plan(Message):
    """A schedule as it was asked for. Temporal keeps a cron expression only as a calendar."""

    flow: str
    cron: str | None = None
    every: float | None = None
    timezone: str = "UTC"
    overlap: bool = False


class HeldUp(BaseModel):
    run: str
    waiting: list[Wait]


class Scheduled(Plan):
    id: str
    paused: bool
    next_run_at: datetime | None
    last_run: str | None
    running: list[str]
    skipped: int
    """How many starts were left out because the run before had not ended."""
    held_up_by: HeldUp | None


async def add(runs: Runs, schedule_id: str, plan: Plan, given: Any) -> Scheduled:
    if plan.every is not None and (plan.every < 1 or plan.every % 1):
        raise ChainstayError("invalid_input", "--every takes a whole number of seconds, such as 30s, 10m or 1d.")
    action = ScheduleActionStartWorkflow(
        plan.flow, args=[given], id=schedule_id, task_queue=runs.runtime.settings.task_queue, task_timeout=TASK_TIMEOUT
    )
    spec = ScheduleSpec(
        cron_expressions=[] if plan.cron is None else [plan.cron],
        intervals=[] if plan.every is None else [ScheduleIntervalSpec(timedelta(seconds=plan.every))],
        time_zone_name=plan.timezone,
    )
    policy = SchedulePolicy(overlap=ScheduleOverlapPolicy.ALLOW_ALL if plan.overlap else ScheduleOverlapPolicy.SKIP)
    try:
        await runs.client.create_schedule(schedule_id, Schedule(action, spec, policy), memo={_MEMO: plan})
    except ScheduleAlreadyRunningError:
        message = f"There is already a schedule {schedule_id!r}. Remove it first, or give this one another --id."
        raise ChainstayError("invalid_input", message) from None
    except RPCError as error:
        if error.status != RPCStatusCode.INVALID_ARGUMENT:
            raise
        raise ChainstayError(
            "invalid_input",
            f"{error.message.rstrip('.')}. --cron takes five fields, such as '0 9 * * MON-FRI', and --timezone a name "
            "such as Europe/Berlin.",
        ) from None
    added = await _describe(runs, schedule_id)
    if added is None or added.next_run_at is None:
        await remove(runs, schedule_id)
        raise ChainstayError("invalid_input", f"The time {plan.cron!r} never comes. Check its day and month.")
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
    return sorted([each.id async for each in listed if _MEMO in each.raw_entry.memo.fields])


async def _describe(runs: Runs, schedule_id: str) -> Scheduled | None:
    """None if there is no such schedule of Chainstay's. The namespace may hold other people's."""
    try:
        found = await runs.client.get_schedule_handle(schedule_id).describe()
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            return None
        raise
    plan = await found.memo_value(_MEMO, None, type_hint=Plan)
    if plan is None:
        return None
    info = found.info
    running, recent = _run_ids(info.running_actions), _run_ids([each.action for each in info.recent_actions])
    records = [(await runs.get(run_id).view()).record for run_id in running if await runs.get(run_id).exists()]
    held = (HeldUp(run=record.id, waiting=record.waiting) for record in records if record.waiting)
    return Scheduled(
        **plan.model_dump(),
        id=schedule_id,
        paused=found.schedule.state.paused,
        next_run_at=next(iter(info.next_action_times), None),
        last_run=recent[-1] if recent else None,
        running=[record.id for record in records if record.status in ("running", "waiting")],
        skipped=info.num_actions_skipped_overlap,
        held_up_by=None if plan.overlap else next(held, None),
    )


def _run_ids(actions: Iterable[object]) -> list[str]:
    return [each.workflow_id for each in actions if isinstance(each, ScheduleActionExecutionStartWorkflow)]
