import asyncio
import json
import uuid
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from temporalio.client import Schedule, ScheduleActionStartWorkflow, ScheduleSpec

from chainstay.errors import ChainstayError
from chainstay.operations import schedules
from chainstay.operations.schedules import Timetable
from tests.support.flows import flow, value
from tests.support.project import until

INPUTS = {"count": {"type": "integer"}}


@pytest.fixture
def name():
    return f"flow-{uuid.uuid4().hex[:8]}"


async def cli(project, *arguments, **options):
    return await asyncio.to_thread(project.cli, "schedule", *arguments, **options)


async def listed(project, name):
    return next((each for each in await schedules.all_schedules(project.runs) if each.id == name), None)


async def test_a_schedule_runs_its_flow_and_shows_the_run_that_holds_it_up(project, name):
    ask = {"id": "ask", "type": "approval", "message": "Go?"}
    project.write(
        flow(None, ask, value("say", at="{{ run.scheduled_at }}", count="{{ input.count }}"), inputs=INPUTS), name
    )
    added = await cli(project, "add", name, "--every", "4s", "-i", "count=3")
    assert added.returncode == 0 and "No worker" not in added.stderr, added.stderr

    async def skipping():
        found = await listed(project, name)
        return found.held_up_by and found.skipped

    await until(skipping)
    [shown] = [each for each in json.loads((await cli(project, "list", "--json")).stdout) if each["id"] == name]
    run_id = shown["held_up_by"]["run"]
    assert (shown["running"], shown["held_up_by"]["waiting"][0]["kind"]) == ([run_id], "approval")
    assert (
        f"Held up by a waiting run (approval at ask). See `chainstay status {run_id}`"
        in (await cli(project, "list")).stdout
    )

    assert f"{run_id} carries on" in (await cli(project, "remove", name)).stderr
    assert await listed(project, name) is None
    output = (await project.decide(run_id, "approve")).output
    assert output["count"] == 3
    assert datetime.fromisoformat(output["at"]) == datetime.fromisoformat(run_id.removeprefix(f"{name}-"))


async def test_cron_is_read_in_its_zone_and_a_schedule_is_never_replaced(idle_project, name):
    runs, plan = idle_project.runs, Timetable(flow=name, cron="30 9 29 2 *", timezone="Asia/Kolkata")
    added = await schedules.add(runs, name, plan, None)
    assert f"{added.next_run_at.astimezone(ZoneInfo('Asia/Kolkata')):%m-%d %H:%M}" == "02-29 09:30"
    with pytest.raises(ChainstayError, match="another --id"):
        await schedules.add(runs, name, Timetable(flow=name, every=60), None)
    with pytest.raises(ChainstayError, match=f"Did you mean '{name}'"):
        await schedules.remove(runs, name + "s")
    assert (await schedules.remove(runs, name)).cron == plan.cron


@pytest.mark.parametrize(
    ("when", "cause"),
    [
        ({"cron": "every day"}, "five fields"),
        ({"cron": "61 * * * *"}, "five fields"),
        ({"cron": ""}, "five fields"),
        ({"cron": "0 0 30 2 *"}, "never comes"),
        ({"cron": "0 9 * * *", "timezone": "Mars/Olympus"}, "Mars/Olympus"),
        ({"every": 60, "timezone": "Mars/Olympus"}, "Mars/Olympus"),
        ({"every": 0}, "whole number"),
        ({"every": 1.5}, "whole number"),
    ],
)
async def test_a_bad_time_is_refused(idle_project, name, when, cause):
    with pytest.raises(ChainstayError, match=cause):
        await schedules.add(idle_project.runs, name, Timetable(flow=name, **when), None)
    assert await listed(idle_project, name) is None


async def test_a_schedule_that_holds_temporals_own_cron_text_is_listed_fires_and_is_removed(project, name):
    """As 0.1.0 made them, and with seven fields, which it let through."""
    project.write(flow(None, value("say", word="hello")), name)
    queue, cron = project.runs.runtime.settings.task_queue, "* * * * * * *"
    action = ScheduleActionStartWorkflow(name, args=[None], id=name, task_queue=queue)
    memo = {"chainstay.schedule": {"flow": name, "cron": cron, "every": None, "timezone": "UTC", "overlap": False}}
    await project.runs.client.create_schedule(name, Schedule(action, ScheduleSpec(cron_expressions=[cron])), memo=memo)

    async def has_run():
        return (found := await listed(project, name)) and found.last_run

    await until(has_run)
    removed = await schedules.remove(project.runs, name)
    assert (removed.cron, (await project.wait(removed.last_run)).output) == (cron, {"word": "hello"})
    assert await listed(project, name) is None


async def test_a_bad_flow_or_input_is_refused(idle_project, name):
    idle_project.write(flow(None, value("say", word="hello"), inputs=INPUTS), name)
    for arguments, cause in (([name, "-i", "count=many"], "count"), ([name + "s"], "Did you mean")):
        refused = await cli(idle_project, "add", *arguments, "--every", "1h")
        assert refused.returncode == 2 and cause in refused.stderr
    assert await listed(idle_project, name) is None


async def test_it_says_when_nothing_keeps_the_embedded_server_up(idle_project, name):
    idle_project.write(flow(None, value("say", word="hello")), name)
    del idle_project.env["TEMPORAL_ADDRESS"]
    added = await cli(idle_project, "add", name, "--cron", "@daily")
    assert added.returncode == 0 and "embedded Temporal server stops" in added.stderr
