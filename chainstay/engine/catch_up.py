"""Lets only one run of a schedule catch up after an outage, and for the latest time that was missed.

A schedule's catch-up window does this while Temporal itself is down. While only the workers are down, Temporal goes on
starting runs: all of them if they may overlap, and otherwise just the oldest, which holds the others back.
"""

import re
from datetime import UTC, datetime, timedelta

from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest
from temporalio.client import Client, ScheduleOverlapPolicy
from temporalio.service import RPCError, RPCStatusCode

from chainstay.clients.temporal import is_missing
from chainstay.errors import ChainstayError

SCHEDULE_MEMO = "chainstay.schedule"
LEAST_CATCH_UP_WINDOW = timedelta(seconds=10)
"""Temporal's own floor."""

_RUN_ID = re.compile(r"(.+)-\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", re.DOTALL)
_SECOND = timedelta(seconds=1)
_PAGE = 1000  # The most times that Temporal lists at once.


async def catch_up(client: Client, run_id: str, scheduled_at: str | None, started_at: str) -> str | None:
    """The time that a run which is about to begin stands for. Raises if a later run takes its place.

    A run that is on time costs no request. One that a person triggered or backfilled is left as it is.
    """
    named = _RUN_ID.fullmatch(run_id)
    if scheduled_at is None or not named:
        return scheduled_at
    due = datetime.fromisoformat(scheduled_at)
    # Temporal may not yet have acted on a time that has only just come.
    now = datetime.now(UTC) - _SECOND
    if now <= due:
        return scheduled_at
    try:
        return (await _stands_for(client, named[1], due, datetime.fromisoformat(started_at), now)).isoformat()
    except RPCError as error:
        if not (is_missing(error) or error.status == RPCStatusCode.PERMISSION_DENIED):
            raise
        return scheduled_at


async def _stands_for(client: Client, schedule: str, due: datetime, started: datetime, now: datetime) -> datetime:
    times = await _times(client, schedule, due - _SECOND, now)
    if due not in times or times[-1] == due:
        return due
    if times[times.index(due) + 1] < started - LEAST_CATCH_UP_WINDOW:
        return due  # The next time had long passed when Temporal started it, so it is a backfill.
    found = await client.get_schedule_handle(schedule).describe()
    if SCHEDULE_MEMO not in found.raw_description.memo.fields:
        return due
    if found.schedule.policy.overlap == ScheduleOverlapPolicy.ALLOW_ALL:
        latest = max((action.scheduled_at for action in found.info.recent_actions), default=due)
        if latest > due:
            message = f"This run was skipped: no worker began it before the run for {latest.isoformat()} was due."
            raise ChainstayError("cancelled", message)
        return due
    if found.schedule.state.paused:
        return due
    # Temporal's next time bounds the search, in case this worker's clock is ahead.
    now = min([now, *(time - _SECOND for time in found.info.next_action_times)])
    latest = due
    page = await _times(client, schedule, max(due, now - _PAGE * _SECOND), now)
    while page := page or await _times(client, schedule, latest, now):
        latest, page = page[-1], []
    return latest


async def _times(client: Client, schedule: str, after: datetime, until: datetime) -> list[datetime]:
    request = ListScheduleMatchingTimesRequest(namespace=client.namespace, schedule_id=schedule)
    request.start_time.FromDatetime(after)
    request.end_time.FromDatetime(until)
    listed = await client.workflow_service.list_schedule_matching_times(request, retry=True)
    return [time for each in listed.start_time if (time := each.ToDatetime(UTC)) > after]
