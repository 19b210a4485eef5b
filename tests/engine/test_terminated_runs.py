"""`on_failure` for a run that never hears of its own end."""

import asyncio
import json
from datetime import timedelta

import pytest

from chainstay.engine import terminated_runs
from tests.support.flows import call, flow, sub_flow, value
from tests.support.history import reset
from tests.support.project import until

ASK = {"id": "ask", "type": "approval", "message": "?"}


@pytest.fixture
def alerts(idle_project, ledger, monkeypatch):
    monkeypatch.setattr(terminated_runs, "LOOK_SECONDS", 0.1)
    idle_project.write(flow(ledger, call("post", "create", id=-1, note="said {{ input | tojson }}")), "alert")
    idle_project.connections(on_failure="alert")
    return lambda: [json.loads(each["arguments"]["note"].removeprefix("said ")) for each in ledger.calls("create")]


def terminate(project, run_id, **why):
    return project.runs.client.get_workflow_handle(run_id).terminate(**why)


async def told_of_next(project, alerts):
    """The runs that are told of by the time that one more is. By then a look has passed over the earlier ones."""
    last = await project.run(flow(None, ASK), name="last")
    await terminate(project, last.id)
    await until(lambda: last.id in [each["run"] for each in alerts()])
    await asyncio.sleep(0.5)
    return [each["run"] for each in alerts() if each["run"] != last.id]


async def test_a_terminated_run_is_told_once_by_two_workers_and_a_later_one(idle_project, alerts):
    project = idle_project
    async with project.worker(), project.worker():
        run = await project.run(flow(None, ASK))
        await terminate(project, run.id, reason="history too long")
        [told] = await until(alerts)
    error = {"code": "cancelled", "message": "The run was ended from outside: terminated (history too long)."}
    assert (told["run"], told["status"], told["error"]) == (run.id, "cancelled", error | {"step": ""})
    async with project.worker():
        assert await told_of_next(project, alerts) == [run.id]
    assert (await project.wait(run.id)).status == "cancelled"


async def test_runs_that_timed_out_while_no_worker_was_up_are_told(idle_project, alerts, monkeypatch):
    project, queue = idle_project, idle_project.settings.task_queue
    monkeypatch.setattr(terminated_runs, "_OVERLAP", 0)
    project.write(flow(None, value("a")))
    async with project.worker():
        await until(lambda: project.runs.runtime.blobs.names("alerts"))
    for _ in range(2):  # Under one id, and neither is ever begun.
        limit = timedelta(seconds=0.1)
        await project.runs.client.start_workflow("flow", id=queue, task_queue=queue, execution_timeout=limit)
        await project.wait(queue)

    async def listed():
        query = f"WorkflowId = '{queue}' AND ExecutionStatus = 'TimedOut'"
        return (await project.runs.client.count_workflows(query)).count == 2

    await until(listed)
    async with project.worker():
        await until(lambda: len(alerts()) == 2)
    assert [(each["run"], each["status"]) for each in alerts()] == [(queue, "failed")] * 2


async def test_a_reset_a_dry_run_and_a_hosts_own_workflow_are_not_told(idle_project, alerts):
    project, queue = idle_project, idle_project.settings.task_queue
    await terminate(project, (await project.runs.client.start_workflow("Own", id=queue, task_queue=queue)).id)
    await terminate(project, (await project.start(flow(None, ASK), dry_run=True)).id)
    await terminate(project, (await project.start(flow(None, ASK, on_failure=None), name="silent")).id)
    async with project.worker():
        await reset(project.runs.client, (await project.run(flow(None, ASK))).id)
        assert await told_of_next(project, alerts) == []


async def test_only_the_parent_of_a_terminated_sub_flow_is_told(alerts, project):
    project.write(flow(None, ASK), "inner")
    run = await project.run(flow(None, sub_flow("sub", "inner", continue_on_error=True)))
    await terminate(project, run.waiting[0].run)
    await project.wait(run.id, for_people=True)
    assert await told_of_next(project, alerts) == [run.id]


@pytest.mark.parametrize("ending", ["fails", "is terminated", "is started late"])
async def test_an_alert_starts_no_other(alerts, project, ledger, ending):
    failure = {"id": "bad", "type": "fail", "message": "It broke."}
    project.write(flow(None, failure | {"delay_before": "0s" if ending == "fails" else "1h"}), "other")
    if ending == "is started late":  # The run starts its own alert, and is terminated while it waits for that.
        run = await project.start(flow(None, failure, on_failure="other"))
        await until(project.runs.get(f"{run.id}/alert-0").exists)
    else:
        run = await project.run(flow(None, ASK, on_failure="other"))
    await terminate(project, run.id)

    async def started():
        return [each.id async for each in project.runs.client.list_workflows(f"WorkflowId STARTS_WITH '{run.id}/'")]

    [alert] = await until(started)
    if ending == "is terminated":
        await terminate(project, alert)
    assert (await told_of_next(project, alerts), await started()) == ([], [alert])
