"""What runs cost on Temporal Cloud, by the server's own count of actions."""

import asyncio
import os
import time

import pytest
from temporalio.worker import Worker

from chainstay.connections.pause import set_pause
from chainstay.engine.heartbeat import BEAT_SECONDS
from tests.connections.test_logins import log_in
from tests.support.flows import call, called, each, flow, ids
from tests.support.oauth_server import OAuthServer
from tests.support.project import until
from tests.support.temporal import Temporal
from tests.support.workers import Deployed

HEARTBEATS = ("grpc_RecordActivityTaskHeartbeat", "grpc_RecordActivityTaskHeartbeatById")
RATE = float(os.environ.get("CHAINSTAY_TEST_COST_RATE", "40"))


@pytest.fixture
def temporal(tmp_path):
    """A server for each test, so that nothing else is counted."""
    with Temporal(tmp_path) as server:
        yield server


class Meter:
    def __init__(self, temporal):
        self._temporal = temporal

    async def __aenter__(self):
        self._before, self._began = await asyncio.to_thread(self._temporal.actions), time.monotonic()
        return self

    async def __aexit__(self, *_):
        self.seconds = time.monotonic() - self._began
        self.others = await asyncio.to_thread(self._temporal.actions) - self._before
        self.heartbeats = sum(self.others.pop(name, 0) for name in HEARTBEATS)
        print(f"{self.seconds:.1f} s, {self.heartbeats} heartbeats, {self.others.total()} others: {self.others}")


@pytest.mark.parametrize("connection", [{}, {"rate_limit": {"per_second": RATE}}], ids=["unlimited", "limited"])
async def test_a_thousand_writes_cost_under_a_hundred_actions(idle_project, temporal, ledger, connection):
    await Deployed(idle_project).ready()
    async with Meter(temporal) as cost:
        record = await idle_project.run(flow(ledger, each("save", "create"), connection=connection), rows=ids(1000))
    assert (record.status, called(ledger, "create")) == ("completed", list(range(1000)))
    assert 0 < cost.others.total() < 100
    assert cost.heartbeats <= cost.seconds / BEAT_SECONDS


async def test_runs_that_wait_for_an_approval_or_a_login_cost_nothing(project, temporal):
    with OAuthServer() as server:
        project.connections({"acme": {"url": server.url, "oauth": True, "writes": "allow"}})
        asked = await project.run(flow(None, {"id": "ask", "type": "approval", "message": "Go?"}), name="asks")
        project.write(flow(None, call("make", "create", id=1)), "inner")
        locked = await project.run(flow(None, {"id": "sub", "type": "flow", "flow": "inner"}))
        assert [record.waiting[0].kind for record in (asked, locked)] == ["approval", "login"]
        await asyncio.sleep(6)  # Writing the connections file wakes them, twice.
        async with Meter(temporal) as cost:
            await asyncio.sleep(7)
        assert (cost.heartbeats, cost.others) == (0, {})
        await log_in(project, server)
        assert (await project.wait(locked.id, for_people=True)).status == "completed"
        assert len(server.calls) == 1


async def test_a_login_wakes_a_run_whether_or_not_a_worker_is_up(idle_project):
    project = idle_project
    with OAuthServer(lapse_after=1) as server:
        await log_in(project, server)
        project.connections = lambda _: None  # An edit of that file would wake the run too.
        async with project.worker():
            asked = await project.run(flow(None, each("save", "create", concurrency=1)), rows=ids(3))
        assert (asked.waiting[0].kind, len(server.calls)) == ("login", 1)
        await log_in(project, server)
        async with project.worker():
            assert (await project.wait(asked.id, for_people=True)).status == "completed"


async def test_a_paused_table_sends_no_heartbeats_and_looks_ever_less_often(project, temporal, ledger, caplog):
    caplog.set_level("INFO", "chainstay")
    await set_pause(project.runs.client, "acme", "all")
    run = await project.start(flow(ledger, each("save", "create")), rows=ids(5))

    async def timers():
        events = (await project.runs.client.get_workflow_handle(run.id).fetch_history()).events
        waits = [each.timer_started_event_attributes.start_to_fire_timeout.seconds for each in events]
        return 16 in waits and [seconds for seconds in waits if seconds]

    assert await until(timers) == [1, 4, 16]
    async with Meter(temporal) as cost:
        await asyncio.sleep(7)
    assert (cost.heartbeats, cost.others, ledger.calls()) == (0, {}, [])
    await set_pause(project.runs.client, "acme", None)
    assert (await project.wait(run.id)).output["succeeded"] == 5
    assert [caplog.messages.count(f"The connection acme is {how}.") for how in ("paused", "no longer paused")] == [1, 1]


async def test_a_hosts_worker_keeps_its_settings_and_its_calls_can_be_cancelled(idle_project, temporal, ledger):
    project = idle_project
    ledger.fault(tool="create", hold=True)
    async with Worker(project.runs.client, task_queue=project.settings.task_queue) as worker:
        assert worker.config(active_config=True)["max_heartbeat_throttle_interval"].total_seconds() == 60
        run = await project.start(flow(ledger, each("save", "create")), rows=ids(1))
        await until(ledger.calls)
        async with Meter(temporal) as cost:
            await asyncio.sleep(12)
        assert cost.seconds / BEAT_SECONDS - 2 <= cost.heartbeats <= cost.seconds / BEAT_SECONDS + 2
        [pending] = (
            await project.runs.client.get_workflow_handle(run.id).describe()
        ).raw_description.pending_activities
        assert pending.attempt == 1
        await run.cancel()
        assert (await asyncio.wait_for(project.wait(run.id), 20)).status == "cancelled"
    assert called(ledger, "create") == [0]


async def test_a_cancel_reaches_a_deployed_workers_call(idle_project, ledger):
    await Deployed(idle_project).ready()
    ledger.fault(tool="create", hold=True)
    run = await idle_project.start(flow(ledger, each("save", "create")), rows=ids(1))
    await until(ledger.calls)
    await run.cancel()
    assert (await asyncio.wait_for(idle_project.wait(run.id), 20)).status == "cancelled"


async def test_following_a_run_asks_ever_less_of_temporal(project, temporal):
    assert (await project.run(flow(None, {"id": "rest", "type": "wait", "duration": "8s"}))).status == "completed"
    asked = await asyncio.to_thread(temporal.counted, "service_requests", "operation")
    assert 0 < asked["DescribeWorkflowExecution"] < 40
