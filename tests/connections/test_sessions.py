"""Whose server state a call sees, where it lives, and when it ends."""

import asyncio
from collections import Counter

import psutil
import pytest

from tests.support.flows import call, each, flow, ids
from tests.support.project import until
from tests.support.servers import is_running
from tests.support.workers import Deployed

PAUSE = {"id": "pause", "type": "approval", "message": "Go on?"}


@pytest.fixture
async def two_workers(project):
    async with project.worker():
        await project.connect()  # A client of neither, so that no run is handed straight to one.
        yield project


def sub(step, **fields):
    return {"id": step, "type": "flow", "flow": "inner", **fields}


async def test_each_run_has_one_session_across_steps_branches_and_sub_flows(two_workers, stateful):
    project = two_workers
    project.connections({"acme": stateful.connection(writes="allow")})
    project.write(flow(None, call("count", "count")), "inner")
    branches = [call("a", "count"), call("b", "count") | {"needs": []}, sub("c", needs=[]), sub("d", needs=[])]
    table = call("rows", "count") | {"for_each": [1, 2], "needs": list("abcd")}
    project.write(flow(None, *branches, table, sub("e"), call("read", "get", id=1), call("last", "count")))
    records = await asyncio.gather(*(project.run(None) for _ in range(6)))
    assert [record.output["result"] for record in records] == [{"count": 8}] * 6
    assert list(Counter(each["session"] for each in stateful.calls()).values()) == [9] * 6


@pytest.mark.parametrize(
    ("mode", "tool", "sessions"), [("auto", "get", 1), ("auto", "put", 2), ("run", "get", 2), ("shared", "put", 1)]
)
async def test_the_mode_says_when_two_runs_share(project, stateful, mode, tool, sessions):
    for _ in range(2):
        await project.run(flow(stateful, call("a", tool, id=1), call("b", tool, id=2), connection={"session": mode}))
    used = [each["session"] for each in stateful.calls()]
    assert (len(set(used)), used[0] == used[1]) == (sessions, True)


async def test_a_session_closes_however_its_run_ends(project, stdio):
    project.write(flow(stdio, call("a", "count"), PAUSE, connection={"session": "run"}))
    runs = await asyncio.gather(*(project.run(None) for _ in range(4)))
    assert sum(map(is_running, stdio.pids())) == len(stdio.pids()) == 4
    await project.decide(runs[0].id, "approve")
    await project.decide(runs[1].id, "deny")
    await project.runs.get(runs[2].id).cancel()
    await until(lambda: sum(map(is_running, stdio.pids())) == 1, timeout=20)
    await project.runs.client.get_workflow_handle(runs[3].id).terminate()
    await until(lambda: not any(map(is_running, stdio.pids())), timeout=20)


async def test_twenty_overlapping_runs_share_a_few_sessions_and_one_is_cancelled(two_workers, stateful):
    project = two_workers
    steps = [call("a", "count"), call("b", "slow", seconds=0.2, id="{{ input.n }}"), call("c", "count")]
    stateful.fault(hold=True, tool="slow", where={"id": 0})
    project.write(flow(stateful, *steps, connection={"max_sessions": 5}))
    runs = [await project.start(None, {"n": n}) for n in range(20)]
    await until(lambda: any(each["arguments"].get("id") == 0 for each in stateful.calls()))
    await runs[0].cancel()
    records = [await project.wait(run.id) for run in runs]
    assert [record.status for record in records] == ["cancelled", *["completed"] * 19]
    assert [record.output["result"] for record in records[1:]] == [{"count": 2}] * 19


async def test_runs_that_wait_give_up_their_process_rather_than_block_others(project, stdio, monkeypatch):
    monkeypatch.setattr("chainstay.clients.mcp.slots.PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr("chainstay.clients.mcp.slots.IDLE_SECONDS", 1)
    project.write(
        flow(stdio, call("a", "count"), PAUSE, call("b", "count"), connection={"max_sessions": 1, "session": "run"})
    )
    first = await project.run(None)
    assert (await project.run(None)).status == "waiting"
    assert sum(map(is_running, stdio.pids())) == 1
    record = await project.decide(first.id, "approve")
    assert (record.output["result"], "was lost" in record.steps["b"].notes[0]) == ({"count": 1}, True)


async def test_a_run_outlives_the_worker_with_its_session_and_no_process_does(idle_project, stdio):
    project = idle_project
    steps = [call("a", "spawn"), PAUSE, call("b", "spawn"), each("rows", "get"), PAUSE | {"id": "again"}]
    first = Deployed(project).process
    asked = await project.run(flow(stdio, *steps, connection={"session": "run"}), rows=ids(200))
    second = (await Deployed(project).ready()).process

    async def stop(worker, how):
        started = [each.pid for each in psutil.Process(worker.pid).children(recursive=True)]
        assert len(started) >= 3
        how()
        await until(lambda: not any(map(is_running, started)), timeout=10)

    await stop(first, first.kill)
    record = await project.decide(asked.id, "approve")
    assert (record.waiting[0].step, record.steps["rows"].rows.succeeded) == ("again", 200)
    assert "new ones" in record.steps["b"].notes[0]
    assert len(stdio.pids()) == 2
    await stop(second, second.terminate)
