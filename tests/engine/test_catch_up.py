"""What a schedule's runs do when the workers come back."""

import uuid
from datetime import UTC, datetime, timedelta

import pytest
from temporalio.client import ScheduleBackfill, ScheduleOverlapPolicy

from chainstay.engine.catch_up import catch_up
from chainstay.operations import schedules
from chainstay.operations.schedules import Timetable
from tests.support.flows import flow, value
from tests.support.project import until


@pytest.fixture
async def schedule(idle_project):
    """Adds a schedule while no worker is up, and gives its handle."""
    name, handles = f"flow-{uuid.uuid4().hex[:8]}", []
    idle_project.write(flow(None, value("say", at="{{ run.scheduled_at }}")), name)

    async def add(**when):
        await schedules.add(idle_project.runs, name, Timetable(flow=name, **when), None)
        handles.append(idle_project.runs.client.get_schedule_handle(name))
        return handles[0]

    yield add
    await handles[0].delete()


async def started(handle, count=1, skipped=0):
    """The ids of the runs started, oldest first, once there are this many."""

    async def enough():
        info = (await handle.describe()).info
        return info.num_actions >= count and info.num_actions_skipped_overlap >= skipped

    await until(enough)
    actions = sorted((await handle.describe()).info.recent_actions, key=lambda each: each.scheduled_at)
    return {each.action.workflow_id: each.scheduled_at for each in actions}


async def test_of_runs_that_may_overlap_only_the_latest_is_made(idle_project, schedule):
    handle = await schedule(every=1, overlap=True)
    await started(handle, 4)
    await handle.pause()
    runs = await started(handle)
    await until(lambda: datetime.now(UTC) > max(runs.values()) + timedelta(seconds=1))

    async with idle_project.worker():
        *missed, latest = [await idle_project.wait(run_id) for run_id in runs]

    assert {(each.error.code, len(each.steps)) for each in missed} == {("cancelled", 0)}
    assert datetime.fromisoformat(latest.output["at"]) == max(runs.values())


async def test_the_run_that_held_the_others_back_stands_for_the_latest_of_them(idle_project, schedule):
    handle = await schedule(every=1)
    [(run_id, due)] = (await started(handle, skipped=4)).items()

    async with idle_project.worker():
        record = await idle_project.wait(run_id)

    assert due + timedelta(seconds=3) <= datetime.fromisoformat(record.output["at"]) <= datetime.now(UTC)


@pytest.mark.parametrize(("when", "step"), [({"every": 60}, 60), ({"cron": "0 * * * *"}, 3600)])
async def test_the_latest_time_is_found_after_a_long_outage(idle_project, schedule, when, step):
    handle = await schedule(**when)
    due = (datetime.now(UTC) - timedelta(days=100)).replace(minute=0, second=0, microsecond=0)
    run_id = f"{handle.id}-{due:%Y-%m-%dT%H:%M:%SZ}"

    latest = datetime.fromisoformat(await catch_up(idle_project.runs.client, run_id, due.isoformat(), due.isoformat()))

    assert (latest.timestamp() % step, 0 < (datetime.now(UTC) - latest).total_seconds() < step + 30) == (0, True)


@pytest.mark.parametrize("overlap", [True, False])
async def test_each_run_of_a_backfill_keeps_its_own_time(idle_project, schedule, overlap):
    handle = await schedule(cron="0 0 1 1 *", overlap=overlap)
    years = datetime(2020, 6, 1, tzinfo=UTC), datetime(2023, 6, 1, tzinfo=UTC)
    await handle.backfill(ScheduleBackfill(*years, ScheduleOverlapPolicy.ALLOW_ALL))
    runs = await started(handle, 3)

    async with idle_project.worker():
        records = [await idle_project.wait(run_id) for run_id in runs]

    assert [record.output["at"][:4] for record in records] == ["2021", "2022", "2023"]


async def test_a_run_whose_schedule_is_gone_keeps_its_time(idle_project):
    due = "2026-01-01T00:00:00+00:00"
    assert await catch_up(idle_project.runs.client, "gone-2026-01-01T00:00:00Z", due, due) == due
