"""Rate limits, judged by when the calls reached the server."""

import asyncio
import uuid

import pytest
from temporalio.client import WorkflowExecutionStatus

from chainstay.connections import rate_limit
from chainstay.connections.resolve import rate_limit_key
from chainstay.flow.connection import Connection
from chainstay.protocol.limiter import LIMITER
from chainstay.storage.journal import Journal
from chainstay.workflows import limiter
from tests.support.flows import call, each, ids
from tests.support.project import Project, until

JITTER = 0.3
"""How much later than another one call may reach the ledger on a busy machine."""


@pytest.fixture
def name():
    """Limiters outlive a test, so each test has a connection of its own."""
    return f"acme-{uuid.uuid4().hex[:8]}"


def limit(project, ledger, name, **rate_limit):
    project.connections({name: ledger.connection(writes="allow", rate_limit=rate_limit or None)})


def table(name, tool="get", **fields):
    return {"steps": [each("rows", tool, connection=name, **fields)]}


def times(ledger):
    return sorted(each["time"] for each in ledger.calls())


def limiter_of(project, ledger, name):
    return project.runs.client.get_workflow_handle(
        f"{LIMITER}/{rate_limit_key(name, Connection(**ledger.connection()))}"
    )


def assert_within(moments, per_second, burst=1):
    """A token bucket at the server would have let every call through."""
    free_at = 0
    for moment in moments:
        assert moment + JITTER >= free_at - (burst - 1) / per_second
        free_at = max(free_at, moment) + 1 / per_second


async def test_two_workers_and_two_runs_hold_one_limit_whatever_their_keys(project, ledger, name, tmp_path):
    other = Project(tmp_path / "other", project.address)
    async with other.worker(encryption_key="k" * 32):
        for one in (project, other):
            limit(one, ledger, name, per_second=30, burst=5)
        records = await asyncio.gather(
            project.run(table(name), rows=ids(45)), other.run(table(name, "create"), rows=ids(45))
        )
    assert [record.output["succeeded"] for record in records] == [45, 45]
    assert_within(times(ledger), 30, 5)
    reads, writes = ([each["time"] for each in ledger.calls(tool)] for tool in ("get", "create"))
    assert max(reads[0], writes[0]) < min(reads[-1], writes[-1]), "they took turns"


async def test_single_calls_share_the_budget_and_a_burst_goes_first(project, ledger, name):
    limit(project, ledger, name, per_second=4, burst=3)
    record = await project.run({"steps": [call(f"s{n}", "get", id=n) | {"connection": name} for n in range(7)]})
    assert record.status == "completed"
    assert_within(times(ledger), 4, 3)


async def test_writes_that_a_slow_fence_held_do_not_bunch(project, ledger, name, monkeypatch):
    confirm, stalls = Journal._flush, [0, 0, 0.8]

    async def stalling(self):
        await asyncio.sleep(stalls.pop(0) if stalls else 0)
        return await confirm(self)

    monkeypatch.setattr(Journal, "_flush", stalling)
    limit(project, ledger, name, per_second=10)
    assert (await project.run(table(name, "create"), rows=ids(14))).output["succeeded"] == 14
    assert len(ledger.calls()) == 14
    assert_within(times(ledger), 10)


async def test_a_slot_missed_under_a_slow_limit_is_handed_back(project, ledger, name, monkeypatch):
    confirm = Journal._flush

    async def slow(self):
        await asyncio.sleep(0.2)
        return await confirm(self)

    monkeypatch.setattr(Journal, "_flush", slow)
    monkeypatch.setattr(rate_limit, "_PACE", 1)
    limit(project, ledger, name, per_second=0.001)
    run = await project.start(table(name, "create"), rows=ids(3))
    await until(ledger.calls)
    await run.cancel()
    await project.wait(run.id)
    assert len(ledger.calls()) == 1


async def test_a_429_holds_every_worker(project, ledger, name, tmp_path):
    other = Project(tmp_path / "other", project.address)
    async with other.worker():
        for one in (project, other):
            limit(one, ledger, name, per_second=20, burst=2)
        runs = asyncio.gather(project.run(table(name), rows=ids(20)), other.run(table(name, "put"), rows=ids(20)))
        await until(lambda: ledger.calls("get") and ledger.calls("put"))
        ledger.fault(status=429, retry_after=2, times=1)
        assert [record.output["succeeded"] for record in await runs] == [20, 20]
    [refused] = ledger.events("refused")
    assert not [moment for moment in times(ledger) if 2 * JITTER < moment - refused["time"] < 2]
    assert_within(times(ledger), 20, 2)


async def test_an_edited_limit_reaches_the_calls_that_are_waiting(project, ledger, name):
    limit(project, ledger, name, per_second=0.001)
    run = await project.start(table(name), rows=ids(10))
    await until(ledger.calls)
    await asyncio.sleep(0.3)
    assert len(ledger.calls()) == 1
    limit(project, ledger, name, per_second=100)
    assert (await project.wait(run.id)).output["succeeded"] == 10


async def test_the_limit_outlives_a_killed_worker(idle_project, ledger, name, tmp_path):
    limit(idle_project, ledger, name, per_second=20)
    first = idle_project.spawn_worker()
    doomed = await idle_project.start(table(name), rows=ids(1000))
    await until(ledger.calls)
    other = Project(tmp_path / "other", idle_project.address)
    limit(other, ledger, name, per_second=20)
    async with other.worker():
        run = await other.start(table(name, "create"), rows=ids(20))
        await until(lambda: ledger.calls("create"))
        first.kill()
        assert (await other.wait(run.id)).output["succeeded"] == 20
    await doomed.cancel()
    assert_within(times(ledger), 20)


async def test_the_limiter_continues_as_new_and_ends_when_idle(project, ledger, name, monkeypatch):
    monkeypatch.setattr(limiter, "_MOST_UPDATES", 5)
    monkeypatch.setattr(limiter, "_IDLE_SECONDS", 1)
    limit(project, ledger, name, per_second=30)
    assert (await project.run(table(name), rows=ids(30))).output["succeeded"] == 30
    assert_within(times(ledger), 30)
    handle = limiter_of(project, ledger, name)
    await handle.result()
    assert (await handle.describe()).status == WorkflowExecutionStatus.COMPLETED
    assert (
        (await handle.fetch_history()).events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    )


async def test_a_connection_with_no_limit_starts_no_limiter(project, ledger, name):
    limit(project, ledger, name)
    assert (await project.run(table(name), rows=ids(5))).output["succeeded"] == 5
    assert not await project.runs.get(limiter_of(project, ledger, name).id).exists()
