"""The first release really runs, leaves runs in every state, and is killed. This one takes over its data."""

import asyncio
import json
import subprocess
import sys
import time
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.worker import Worker

from chainstay.connections.pause import read_pause
from chainstay.engine.definitions import definition_content
from chainstay.json_values import loads
from chainstay.protocol.decisions import Decision
from tests.support.claude_script import by_turn, reply, tool_use
from tests.support.flows import call, called, create, each, flow, sub_flow, value
from tests.support.oauth_server import OAuthServer
from tests.support.project import Project, until
from tests.support.released import FORMAT_1, released
from tests.support.temporal import Temporal

GUARDED = {"connection": "guarded"}
SLEEP = 45
LOG_IN = """
import asyncio, sys, pathlib, runpy
from chainstay.clients.mcp.endpoint import Endpoint, OAuthSettings
from chainstay.clients.mcp.oauth import login
visit = runpy.run_path(sys.argv[3])["visit"]
endpoint = Endpoint("sso", "streamable_http", sys.argv[1], oauth=OAuthSettings())
asyncio.run(login(endpoint, pathlib.Path(sys.argv[2]), visit))
"""
FLOWS = {
    "completed": [each("add", "create", once="{{ row.id }}", continue_on_error=True)],
    "failed": [create("first", 200), each("add", "create", concurrency=1), create("last", 299)],
    "waiting": [create("first", 300) | {"delay_after": 0.2}, each("add", "create") | GUARDED],
    "decided": [create("write", 400) | GUARDED, create("other", 401) | GUARDED],
    "asleep": [create("first", 500), {"id": "nap", "type": "wait", "duration": SLEEP}, create("last", 501)],
    "delayed": [create("first", 600), create("last", 601) | {"delay_before": SLEEP}],
    "deadline": [{"id": "ask", "type": "approval", "message": "Go?", "deadline": SLEEP}],
    "killed": [each("add", "create", concurrency=1)],
    "nested": [sub_flow("sub", "inner", for_each="{{ rows }}", input="{{ row }}")],
    "agent": [{"id": "think", "type": "agent", "prompt": "Go.", "connections": ["guarded"]}],
    "paused": [create("write", 1100) | {"connection": "held"}],
    "continued": [
        create("first", 1200),
        value("count", n="{{ (previous.n or 0) + 1 }}") | {"repeat": {"until": "result.n == 40"}},
        create("last", 1201) | GUARDED,
    ],
}
FIRST_ROW = {"completed": 100, "failed": 210, "waiting": 310, "killed": 700, "nested": 800}


@workflow.defn(sandboxed=False)
class Host:
    @workflow.run
    async def run(self, queue: str) -> dict:
        given = {"connection": "guarded", "tool": "create", "arguments": {"id": 1300}}
        return await workflow.execute_child_workflow("chainstay.mcp_call", given, id="hosts-call", task_queue=queue)


def rows(first, count=4):
    return [{"id": number} for number in range(first, first + count)]


@pytest.fixture
def old(tmp_path):
    env = released(FORMAT_1, tmp_path / "released")
    limits = tmp_path / "released/chainstay/workflows/execution.py"  # So that a short run continues as new.
    limits.write_text(limits.read_text().replace("_MOST_EVENTS = 4000", "_MOST_EVENTS = 100"))
    return env


@pytest.mark.timeout(300)
async def test_a_deployment_is_upgraded_with_runs_in_every_state(tmp_path, ledger, old, claude):
    stand_in = claude(by_turn(reply(tool_use("get", {"id": 1})), reply(tool_use("create", {"id": 900})), "Done."))
    with Temporal(tmp_path) as temporal:
        project = Project(tmp_path, temporal.address)
        allowed = ledger.connection(writes="allow")
        project.connections({"acme": allowed, "held": allowed, "guarded": ledger.connection()})
        inner = [create("a", "{{ input.id }}"), create("b", "{{ input.id + 50 }}") | GUARDED]
        for name, steps in {**FLOWS, "inner": inner}.items():
            project.write({"steps": steps}, name)
        ledger.fault(refuse="busy", where={"id": 102}, times=1)
        ledger.fault(refuse="busy", where={"id": 212}, times=1)
        ledger.fault(hold=True, where={"id": 702})
        runs = await project.connect()
        try:
            assert project.cli("pause", "held", env=old).returncode == 0
            worker = project.spawn_worker(env=old)
            async with Worker(runs.client, task_queue="host", workflows=[Host]):
                host = await runs.client.start_workflow(
                    Host.run, project.settings.task_queue, id="host", task_queue="host"
                )
                for name in FLOWS:
                    given = {"rows": rows(FIRST_ROW[name])} if name in FIRST_ROW else None
                    await runs.client.start_workflow(name, given, id=name, task_queue=project.settings.task_queue)
                await until(runs.get("hosts-call").exists)
                for name in (
                    "completed",
                    "failed",
                    "waiting",
                    "decided",
                    "deadline",
                    "agent",
                    "continued",
                    "hosts-call",
                ):
                    await project.wait(name)

                async def at_rest():
                    nested = (await runs.get("nested").view()).record
                    return len(nested.waiting) == 4 and {500, 600, 702} <= set(called(ledger, "create"))

                await until(at_rest)
                await asyncio.sleep(1.5)
                worker.kill()
                worker.wait()
                await runs.client.get_workflow_handle("decided").signal("decide", {"action": "approve"})
                temporal.kill()
                await asyncio.to_thread(temporal.start)
                ledger.clear_faults()
                before = len(ledger.calls("create"))
                upgraded = time.time()
                async with project.worker():
                    await _carry_on(project, ledger, host)
                    asleep = {each["arguments"]["id"]: each["time"] for each in ledger.calls("create")}
                    assert all(asleep[first] + SLEEP <= asleep[first + 1] < upgraded + SLEEP for first in (500, 600))
                    history = await runs.client.get_workflow_handle("deadline").describe()
                    assert history.close_time.timestamp() < upgraded + SLEEP
                    assert history.close_time - (
                        await runs.client.get_workflow_handle("host").describe()
                    ).start_time > timedelta(seconds=SLEEP - 1)
        finally:
            project.close()
    assert (before, len(stand_in.requests)) == (4 + 3 + 1 + 1 + 1 + 3 + 4 + 1 - 1, 3)
    assert called(ledger, "create") == [
        *(*range(100, 105), 200, *range(210, 214), 299, 300, *range(310, 314), 400, 500, 501, 600, 601),
        *(*range(700, 704), *range(800, 804), *range(850, 854), 900, 1100, 1200, 1201, 1300),
    ]


async def _carry_on(project, ledger, host):
    runs = project.runs

    async def upgraded(name):
        async def begun():
            memo = await (await runs.client.get_workflow_handle(name).describe()).memo()
            return memo.get("chainstay", {}).get("format") == 2

        await until(begun)
        return await project.wait(name)

    # Closed runs are audited, exported and retried, and their `once` keys hold.
    assert [line["outcome"] for line in await project.audit("completed")].count("succeeded") == 3
    assert [row["_success"] for row in await project.rows_so_far("failed")] == [True, True, False, None]
    assert (await project.retry("completed")).output["succeeded"] == 4
    assert (await project.retry("failed")).status == "completed"
    again = await project.run(None, name="completed", rows=rows(100, 5))
    assert (again.output["succeeded"], again.output["remembered"]) == (5, 4)

    assert (await upgraded("waiting")).waiting[0].count == 4
    assert (await project.decide("waiting", "approve")).output["succeeded"] == 4
    # The decision that no worker had heard settles the wait that it was for, and no other.
    assert [wait.step for wait in (await upgraded("decided")).waiting] == ["other"]
    doubt = (await upgraded("killed")).waiting[0]
    assert (doubt.kind, doubt.rows) == ("outcome_unknown", [(3, 3)])
    assert (await project.decide("killed", "skip")).output["succeeded"] == 3
    await upgraded("nested")
    while (record := await project.wait("nested")).waiting:
        await project.decide("nested", "approve", id=record.waiting[0].id)
    assert record.output["succeeded"] == 4
    await upgraded("agent")
    agent = await project.decide("agent", "approve")
    assert (agent.output["text"], agent.usage["input_tokens"]) == ("Done.", 30)
    await upgraded("continued")
    assert (await project.decide("continued", "approve")).status == "completed"
    await upgraded("hosts-call")
    await runs.get("hosts-call").decide(Decision(action="approve"))
    assert (await host.result())["result"] == {"id": 1300}
    assert (await read_pause(runs.client, "held"), 1100 in called(ledger, "create")) == ("all", False)
    assert (await asyncio.to_thread(project.cli, "unpause", "held")).returncode == 0
    for name in ("paused", "asleep", "delayed"):
        assert (await project.wait(name)).status == "completed"
    assert (await project.wait("deadline", for_people=True)).error.code == "denied"


async def test_a_run_of_the_command_and_a_login_are_carried_on(idle_project, old):
    project = idle_project
    with OAuthServer() as server:
        project.connections({"sso": {"url": server.url, "oauth": True}})
        helper = sys.modules[OAuthServer.__module__].__file__
        home = project.settings.private_folder("")
        await asyncio.to_thread(
            subprocess.run, [sys.executable, "-P", "-c", LOG_IN, server.url, home, helper], env=old, check=True
        )
        path = project.write({"steps": [create("write", 1) | {"connection": "sso"}]})
        name = project.settings.task_queue
        asked = await asyncio.to_thread(project.cli, "run", path, "--id", name, env=old)
        assert asked.returncode == 3, asked.stderr
        approved = await asyncio.to_thread(project.cli, "approve", name)
    assert approved.returncode == 0, approved.stderr
    assert (json.loads(approved.stdout)["result"], len(server.calls)) == ({"id": 1}, 1)


@pytest.mark.parametrize("key", ["{{ row.email }}", "{{ row.Email | upper | reverse }}"])
async def test_a_once_key_that_was_made_from_a_redacted_cell_holds(idle_project, ledger, old, key):
    project = idle_project
    other = project.write(flow(ledger, value("a", x=1), connection={"headers": {"X-Password": "example"}}), "other")
    project.write(flow(None, value("a", x=1)), "part")  # 0.1.0 read the whole folder to find a flow by its name.
    steps = [sub_flow("first", "part"), each("add", "create", over="input.people", once=key)]
    path = project.write(flow(ledger, *steps))
    people = [{"id": 1, "email": "ada@example.com"}, {"id": 2, "email": "bo@acme.io"}]
    first = await asyncio.to_thread(project.cli, "run", path, "--input", json.dumps({"people": people}), env=old)
    assert "ada@[redacted].com" in first.stdout, first.stderr
    given = {"people": [*people, {"id": 3, "email": "cy@example.com"}]}
    async with project.worker():
        assert (await project.run(None, given, dry_run=True)).output["remembered"] == 2
        assert (await project.run(None, given)).output["remembered"] == 2
    other.unlink()
    await project.connect()
    async with project.worker():
        assert (await project.run(None, given)).output["remembered"] == 3
    assert called(ledger, "create") == [1, 2, 3]


async def test_a_stored_flow_keeps_the_defaults_of_its_day(idle_project, ledger):
    runtime = idle_project.runs.runtime
    steps = [
        {"id": "think", "type": "agent", "prompt": "Go."},
        call("read", "get", id=1) | {"retry": {}},
        create("write", 1),
    ]
    del steps[2]["retry"]
    current = runtime.catalog.at(idle_project.write(flow(ledger, *steps)))
    stored = loads(definition_content({"flow": current}))
    stored["defaults"]["Retry"]["attempts"] = 7
    then = runtime.definitions.restore(stored)["flow"].flow
    assert [step.retry.attempts for step in (*then.steps, *current.steps)] == [7, 7, 7, 3, 3, 3]
    del stored["defaults"]
    first = runtime.definitions.restore(stored)["flow"].flow
    assert (first.steps[0].max_tokens, current.steps[0].max_tokens) == (4096, 32_000)
