"""Days and weeks, under time skipping."""

from datetime import timedelta

from chainstay.worker import build_worker
from tests.support.flows import call, called, flow
from tests.support.project import until
from tests.support.skipping import skipping, skipping_project  # noqa: F401


async def timers(project, run_id, count):
    """Time is skipped only once the run sleeps, or its activities would time out instead."""

    async def started():
        history = await project.runs.client.get_workflow_handle(run_id).fetch_history()
        return (
            sum(event.timer_started_event_attributes.start_to_fire_timeout.seconds > 3600 for event in history.events)
            >= count
        )

    await until(started)


async def test_an_approval_waits_a_week_with_no_worker(tmp_path, ledger):
    async with skipping_project(tmp_path) as project:
        # This server never takes a run back from a worker that has cached it.
        async with build_worker(project.runs.client, project.settings.task_queue, max_cached_workflows=0):
            record = await project.run(flow(ledger, call("write", "create", id=1), writes="ask"))
        await project.skip(timedelta(weeks=1))
        async with project.worker():
            assert ((await project.wait(record.id)).status, ledger.calls()) == ("waiting", [])
            assert (await project.decide(record.id, "approve")).status == "completed"
    assert called(ledger, "create") == [1]


async def test_a_weeks_deadline_denies_on_the_seventh_day(skipping, ledger):  # noqa: F811
    chain = flow(ledger, call("write", "create", id=1), writes="ask", connection={"approval_deadline": "7d"})
    record = await skipping.run(chain)
    await skipping.skip(timedelta(days=6, hours=23))
    assert (await skipping.wait(record.id)).status == "waiting"
    await skipping.skip(timedelta(hours=1))
    record = await skipping.wait(record.id, for_people=True)
    assert (record.error.code, ledger.calls()) == ("denied", [])


async def test_delays_waits_and_long_back_offs_are_durable_timers(skipping, ledger):  # noqa: F811
    ledger.fault(status=429, retry_after=1, tool="create", times=1)
    steps = [
        call("first", "get", id=1) | {"delay_before": "1d", "delay_after": "1d"},
        {"id": "rest", "type": "wait", "duration": "1d"},
        call("last", "create", id=2) | {"retry": {"initial_interval": "1d", "max_interval": "1d"}},
    ]
    run = await skipping.start(flow(ledger, *steps))
    for day, calls in enumerate([0, 1, 1, 1]):
        await timers(skipping, run.id, day + 1)
        await skipping.skip(timedelta(hours=23))
        assert (len(ledger.calls()), len(ledger.events("refused"))) == (calls, day == 3)
        await skipping.skip(timedelta(hours=1))
    assert (await skipping.wait(run.id)).steps["last"].attempts == 2
    assert called(ledger, "create") == [2]
