"""Temporal's own list of a schedule's times is the list that Unix cron would give."""

import random
import uuid
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim
from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest

from chainstay.errors import ChainstayError
from chainstay.operations import schedules
from chainstay.operations.cron import Cron
from chainstay.operations.schedules import Timetable

YEAR = datetime.now(UTC).year + 1
START = datetime(YEAR, 1, 1, tzinfo=UTC)


@pytest.fixture
def fired(idle_project):
    async def times(cron, zone="UTC", start=START, days=365):
        name, client = f"cron-{uuid.uuid4().hex[:8]}", idle_project.runs.client
        plan = Timetable(flow=name, cron=cron, timezone=zone)
        handle = await client.create_schedule(name, schedules.build(name, plan, None, "nobody"))
        request = ListScheduleMatchingTimesRequest(namespace=client.namespace, schedule_id=name)
        request.start_time.FromDatetime(start)
        request.end_time.FromDatetime(start + timedelta(days=days))
        listed = await client.workflow_service.list_schedule_matching_times(request, retry=True)
        await handle.delete()
        return [each.ToDatetime(UTC) for each in listed.start_time]

    return times


def unix(cron, zone, start=START, days=365):
    times = (time.astimezone(UTC) for time in CronSim(cron, start.astimezone(ZoneInfo(zone))))
    return list(dict.fromkeys(takewhile(lambda time: time <= start + timedelta(days=days), times)))


async def test_either_day_field_is_enough_unless_one_starts_with_a_star(fired):
    march = datetime(2031, 3, 1, tzinfo=UTC)
    assert [time.day for time in await fired("0 9 1 * MON", start=march, days=30)] == [1, 3, 10, 17, 24]
    assert [time.day for time in await fired("0 9 */2 * MON", start=march, days=30)] == [3, 17]
    assert [time.day for time in await fired("0 9 * * 6-7", start=march, days=7)] == [1, 2]


@pytest.mark.parametrize(
    ("cron", "zone", "day", "expected"),
    [
        ("30 1 * * *", "America/New_York", (2032, 11, 7), "01:30:01-04:00"),
        ("30 2 * * *", "America/New_York", (2032, 3, 14), "03:00:00-04:00"),
        ("30 2 * * *", "Europe/Berlin", (2032, 3, 28), "03:00:00+02:00"),
        ("30 2 * * *", "Europe/Berlin", (2032, 10, 31), "02:30:01+02:00"),
        ("30 1 * * *", "Europe/Berlin", (2032, 10, 31), "01:30:00+02:00"),
        ("0 2,3 * * *", "Europe/Berlin", (2032, 3, 28), "03:00:00+02:00"),
    ],
)
async def test_a_daily_job_runs_once_on_the_day_that_the_clocks_change(fired, cron, zone, day, expected):
    times = await fired(cron, zone, datetime(*day, tzinfo=ZoneInfo(zone)), days=0.9)
    assert [time.astimezone(ZoneInfo(zone)).isoformat()[11:] for time in times] == [expected]


@pytest.mark.parametrize(
    "zone",
    [
        *("America/New_York", "Europe/Berlin", "Europe/London", "Australia/Sydney", "Australia/Lord_Howe"),
        *("America/Santiago", "America/Havana", "Africa/Cairo", "Pacific/Chatham", "America/Nuuk"),
    ],
)
async def test_a_year_of_night_jobs_matches_unix_cron(fired, zone):
    for cron in ("0 0 * * *", "15 1 * * *", "45 1,2 * * *", "0 2,3 * * *", "30 23 * * *", "0,20 0-4,22,23 * * SAT,SUN"):
        ours = {time.replace(second=0) for time in await fired(cron, zone, days=240)}
        late = START + timedelta(days=240)
        ours |= {time.replace(second=0) for time in await fired(cron, zone, late, days=125)}
        assert [str(time) for time in ours ^ set(unix(cron, zone))] == [], cron


@pytest.mark.parametrize("zone", ["America/Santiago", "America/Havana", "Atlantic/Azores", "Africa/Cairo"])
async def test_a_day_with_no_midnight_keeps_its_weekday(fired, zone):
    for cron in ("0 9 * * SUN", "0 9 * * SAT", "0 9 * * THU", "0 9 * * MON-FRI", "0 0 * * SUN", "0 */6 15 * SAT"):
        ours = [time.replace(second=0) for time in await fired(cron, zone)]
        assert ours == unix(cron, zone), cron


async def test_a_daily_job_runs_once_when_half_an_hour_repeats(fired):
    ours = await fired("30 1 * * *", "Australia/Lord_Howe")
    assert [time.replace(second=0) for time in ours] == unix("30 1 * * *", "Australia/Lord_Howe")


@pytest.mark.parametrize("zone", ["America/New_York", "Europe/Berlin"])
@pytest.mark.parametrize("cron", ["30 * * * *", "0 */2 * * *", "*/20 1 * * *", "*/20 2 * * *"])
async def test_a_job_with_a_star_follows_the_clock(fired, zone, cron):
    for start, days in ((datetime(YEAR, 3, 7, tzinfo=UTC), 26), (datetime(YEAR, 10, 24, tzinfo=UTC), 16)):
        start += timedelta(seconds=5)
        assert sorted(set(await fired(cron, zone, start, days)) ^ set(unix(cron, zone, start, days))) == []


async def test_the_rarest_and_the_busiest_jobs_can_be_scheduled(fired):
    leap_sunday = datetime(2060, 2, 29, tzinfo=UTC)
    assert await fired("0 0 29 2 */7", start=datetime(2040, 1, 1, tzinfo=UTC), days=28 * 365) == [leap_sunday]
    assert len(await fired("* 2 * * *", "Europe/Berlin", datetime(2032, 10, 30, 12, tzinfo=UTC), days=1)) == 120


async def test_random_expressions_match_unix_cron(fired):
    pick = random.Random(1).choice
    for _ in range(20):
        days, months = ["*", "*/3", "1,15", "10-20/5", "31"], ["*", "jan-jun", "*/5", "3,DEC"]
        weekdays = ["*", "*/2", "7", "mon-fri", "5-7", "0,3"]
        cron = " ".join(map(pick, (["7", "10-50/40"], ["0", "23"], days, months, weekdays)))
        assert await fired(cron) == unix(cron, "UTC"), cron


@pytest.mark.parametrize(
    ("cron", "reason"),
    [
        ("0 0 9 * * *", "no field for seconds or years"),
        ("0 0 9 * * * 2030", "This has 7"),
        ("0 9 * *", "This has 4"),
        ("0 9 ? * MON", "The day '\\?' is not valid"),
        ("0 9 L * *", "The day 'L' is not valid"),
        ("0 9 * * MON#2", "The weekday 'MON#2'"),
        ("0 9 * * FRI-SUN", "Sunday is both 0 and 7"),
        ("0 22-2 * * *", "rising ranges"),
        ("*/0 * * * *", "The minute"),
        ("0 9 * MON *", "The month"),
        ("@reboot", "@reboot is not one of @hourly"),
        ("@every 5m", "use --every"),
        ("CRON_TZ=Asia/Tokyo 0 9 * * *", "--timezone"),
        ("0 0 31 4,6 *", "never comes"),
    ],
)
def test_what_unix_cron_would_not_take_is_refused_with_the_reason(cron, reason):
    with pytest.raises(ChainstayError, match=reason):
        Cron(cron, ZoneInfo("UTC"), START)


@pytest.mark.parametrize(
    ("when", "seconds"),
    [
        ({"every": 600}, 600),
        ({"every": 2}, 10),
        ({"cron": "@Daily"}, 86_400),
        ({"cron": "@daily", "timezone": "Europe/Berlin"}, 82_800),
        ({"cron": "0 1,23 * * *"}, 7200),
        ({"cron": "0 9 1 * MON"}, 86_400),
        ({"cron": "@monthly"}, 28 * 86_400),
        ({"cron": "@yearly"}, 365 * 86_400),
    ],
)
def test_the_catch_up_window_holds_only_one_time(when, seconds):
    policy = schedules.build("id", Timetable(flow="flow", **when), None, "queue").policy
    assert policy.catchup_window.total_seconds() == seconds
