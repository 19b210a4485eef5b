"""Pausing a connection."""

import asyncio
import time
import uuid

import pytest

from chainstay.connections.pause import read_pause, set_pause
from tests.support.flows import call, called, each, ids
from tests.support.project import Project, until
from tests.support.temporal import Temporal


@pytest.fixture
def name():
    """A pause covers every connection of its name, other tests' included."""
    return f"acme-{uuid.uuid4().hex[:8]}"


async def held(run):
    async def shows_it():
        return any((step.progress or {}).get("paused") for step in (await run.view()).record.steps.values())

    await until(shows_it)


async def test_a_pause_stops_a_table_outlasts_a_restart_and_an_edit_and_loses_nothing(idle_project, ledger, name):
    project = idle_project
    project.connections({name: ledger.connection(writes="allow")})
    rows = each("rows", "create", connection=name, concurrency=4)
    ledger.fault(hold=True, where={"id": 8})
    ledger.fault(hold=True, where={"id": 9})
    ledger.fault(hold=True, where={"id": 10})
    ledger.fault(hold=True, where={"id": 11})
    async with project.worker():
        run = await project.start({"steps": [rows]}, rows=ids(40))
        await until(lambda: len(ledger.calls()) == 12)
        paused = await asyncio.to_thread(project.cli, "pause", name)
        assert (paused.returncode, paused.stdout, "spelling" in paused.stderr) == (0, "", False)
        await asyncio.sleep(1.1)
        ledger.clear_faults()
        await held(run)
    project.connections({name: ledger.connection(writes="allow", url=f"{ledger.url}?edited")})
    async with project.worker():
        await held(run)
        assert len(ledger.calls()) == 12
        assert (await asyncio.to_thread(project.cli, "unpause", name)).returncode == 0
        assert (await project.wait(run.id)).output["succeeded"] == 40
    assert called(ledger, "create") == list(range(40))


async def test_a_busy_table_stops_within_two_seconds(project, ledger, name):
    project.connections({name: ledger.connection()})
    rows = each("rows", "slow", connection=name, arguments={"seconds": 0.05})
    run = await project.start({"steps": [rows]}, rows=ids(2000))
    await until(ledger.calls)
    await set_pause(project.runs.client, name, "all")
    since = time.time()
    await held(run)
    await run.cancel()
    assert (await project.wait(run.id)).status == "cancelled"
    assert max(each["time"] for each in ledger.calls()) < since + 2


async def test_pausing_writes_lets_reads_through_and_an_edit_meanwhile_applies(project, ledger, name):
    project.connections({name: ledger.connection(writes="allow")})
    await set_pause(project.runs.client, name, "all")
    assert await set_pause(project.runs.client, name, "writes") == "all"
    steps = [call(tool, tool, id=1) | {"connection": name} for tool in ("get", "create")]
    run = await project.start({"steps": steps})
    await held(run)
    project.connections({name: ledger.connection(writes="deny")})
    await asyncio.sleep(1.1)
    await set_pause(project.runs.client, name, None)
    assert (await project.wait(run.id)).error.code == "denied"
    assert [each["tool"] for each in ledger.calls()] == ["get"]


async def test_a_pause_comes_after_the_allow_list_and_before_guardrails(project, ledger, name):
    project.connections({name: ledger.connection(tools=["get"], guardrails=[{"action": "deny"}])})
    await set_pause(project.runs.client, name, "all")
    chain = {"steps": [call("step", "{{ input }}", id=1) | {"connection": name}]}
    assert (await project.run(chain, "create")).error.code == "blocked"
    run = await project.start(None, "get")
    await held(run)
    await set_pause(project.runs.client, name, None)
    assert ((await project.wait(run.id)).error.code, ledger.calls()) == ("denied", [])


async def test_a_name_that_no_file_here_has_is_paused_and_questioned(idle_project, ledger, name):
    idle_project.connections({f"{name}s": ledger.connection()})
    paused = await asyncio.to_thread(idle_project.cli, "pause", name, "--writes")
    assert f"Did you mean '{name}s'?" in paused.stderr
    assert await read_pause(idle_project.runs.client, name) == "writes"


async def test_a_pause_holds_when_every_workflow_is_terminated(tmp_path, ledger, name):
    with Temporal(tmp_path) as server:
        project = Project(tmp_path, server.address)
        project.connections({name: ledger.connection()})
        async with project.worker():
            await set_pause(project.runs.client, name, "all")
            doomed = await project.start({"steps": [call("read", "get", id=1) | {"connection": name}]})
            await held(doomed)
            everything = ("--query", "ExecutionStatus = 'Running'", "--reason", "tidying", "--yes")
            assert (await asyncio.to_thread(server.cli, "workflow", "terminate", *everything)).returncode == 0
            assert (await project.wait(doomed.id)).status == "cancelled"
            await held(await project.start(None))
            assert (await read_pause(project.runs.client, name), ledger.calls()) == ("all", [])
