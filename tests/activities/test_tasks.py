"""Calls that run as tasks: on server-everything for the handshake protocol, and on FastMCP for the stateless one."""

import asyncio
from pathlib import Path

import pytest

from chainstay.clients.mcp.peer import Peer
from chainstay.engine import tasks
from chainstay.errors import NoAnswerError
from tests.support import npm, pypi
from tests.support.claude_script import by_turn, reply, tool_use
from tests.support.flows import call, each, flow, ids
from tests.support.project import until
from tests.support.servers import HttpProcess

pytestmark = pytest.mark.timeout(600)  # The first run installs the servers.
RESEARCH = "simulate-research-query"


class TaskServer(HttpProcess):
    def __init__(self, folder):
        script = Path(__file__).parents[1] / "support" / "task_server.py"
        super().__init__([pypi.program("python", "fastmcp"), "-P", str(script), str(folder)], "/mcp")
        self.folder = folder

    def connection(self, **fields):
        return {"url": self.url, **fields}

    def ledger(self, kind=""):
        return [line for line in (self.folder / "ledger").read_text().splitlines() if line.startswith(kind)]

    def finish(self, id=None):
        (self.folder / ("go" if id is None else f"go-{id}")).touch()


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    with TaskServer(tmp_path_factory.mktemp("tasks")) as server:
        yield server


@pytest.fixture
async def server(_server):
    for path in _server.folder.iterdir():
        path.unlink()
    (_server.folder / "ledger").touch()
    if _server.process.poll() is not None:
        _server.start()
    yield _server
    _server.finish()
    await asyncio.sleep(0.1)


@pytest.fixture
def slow_polls(monkeypatch):
    """As for a task that is some minutes old."""
    monkeypatch.setattr(tasks, "next_poll", lambda now, *_: now + 2.5)


async def on_a_timer(project, run):
    handle = project.runs.client.get_workflow_handle(run.id)

    async def resting():
        timers = [e async for e in handle.fetch_history_events() if e.HasField("timer_started_event_attributes")]
        running = "running" in await outcomes(project, run)
        return timers and running and not (await handle.describe()).raw_description.pending_activities

    await until(resting)


async def outcomes(project, run):
    if (await project.runs.get(run.id).view()).run is None:
        return []
    return [line["outcome"] for line in await project.audit(run.id) if line["kind"] == "call"]


def everything(**fields):
    command = npm.everything_command()
    return {"acme": {"command": command[0], "args": command[1:], "writes": "allow", **fields}}


async def test_a_task_outlasts_the_connections_timeout(project):
    project.connections(everything(timeout=3.5))
    record = await project.run(flow(None, call("a", RESEARCH, topic="tides")))
    assert (record.error, record.steps["a"].attempts) == (None, 1)
    assert "Research Report: tides" in record.output["result"]


@pytest.mark.parametrize("transport", ["stdio", "streamable_http"])
async def test_each_row_gets_the_question_of_its_own_task(project, transport):
    step = call("a", RESEARCH, topic="{{ row.topic }}", ambiguous=True) | {"for_each": "{{ rows }}", "into": "report"}
    with npm.everything() as web:
        project.connections(everything() if transport == "stdio" else {"acme": {"url": web.url, "writes": "allow"}})
        run = await project.start(flow(None, step), rows=[{"topic": "python"}, {"topic": "tides"}])
        for topic, meaning in (("python", "snake"), ("tides", "historical")):

            async def asked(topic=topic):
                return [wait for wait in (await run.view()).record.waiting if f'"{topic}" could' in wait.message]

            (wait,) = await until(asked)
            record = await project.decide(run.id, "answer", id=wait.id, value={"interpretation": meaning})
    titles = [row["report"].splitlines()[0] for row in record.output["rows"]]
    assert titles == ["# Research Report: python (snake)", "# Research Report: tides (historical)"]


async def test_a_task_that_ended_with_its_workers_session_is_in_doubt(idle_project, slow_polls):
    project = idle_project
    project.connections(everything())
    async with project.worker():
        run = await project.start(flow(None, call("a", RESEARCH, topic="tides")))
        await on_a_timer(project, run)
    async with project.worker():
        error = (await project.wait(run.id)).error
        assert (error.code, "no longer knows the call's task" in error.message) == ("outcome_unknown", True)
        assert (await project.retry(run.id)).error.code == "outcome_unknown"


@pytest.mark.parametrize("end", ["kill", "terminate"])
async def test_a_handshake_servers_task_and_its_question_outlast_the_worker(idle_project, end):
    project = idle_project
    with npm.everything() as web:
        project.connections({"acme": {"url": web.url, "writes": "allow"}})
        worker = project.spawn_worker()
        asked = await project.run(flow(None, call("a", RESEARCH, topic="python", ambiguous=True)))
        getattr(worker, end)()
        await asyncio.to_thread(worker.wait)
        async with project.worker():
            record = await project.decide(asked.id, "answer", value={"interpretation": "snake"})
    assert record.output["result"].startswith("# Research Report: python (snake)"), record
    assert record.steps["a"].attempts == 1


@pytest.mark.parametrize("restarts", [False, True], ids=["server stays", "server restarts"])
async def test_a_handshake_servers_task_is_picked_up_in_its_session(idle_project, slow_polls, restarts):
    project = idle_project
    with npm.everything() as web:
        project.connections({"acme": {"url": web.url, "writes": "allow"}})
        async with project.worker():
            run = await project.start(flow(None, call("a", RESEARCH, topic="tides")))
            await on_a_timer(project, run)
        if restarts:
            await asyncio.to_thread(web.restart)
        async with project.worker():
            record = await project.wait(run.id)
    assert await outcomes(project, run) == ["outcome_unknown" if restarts else "succeeded"]
    assert "no longer knows" in record.error.message if restarts else "tides" in record.output["result"]


async def test_cancel_reaches_a_task_in_a_deployed_workers_session(idle_project):
    project = idle_project
    project.connections(everything())
    project.spawn_worker()
    asked = await project.run(flow(None, call("a", RESEARCH, topic="tides", ambiguous=True)))
    await project.runs.get(asked.id).cancel()
    await until(lambda: _has_ended(project, asked.id))
    assert await outcomes(project, asked) == ["outcome_unknown"]  # Only a cancel that the server took settles it.


async def _has_ended(project, run_id):
    return (await project.runs.get(run_id).view()).record.status == "cancelled"


async def test_a_task_holds_no_worker_and_outlasts_one(idle_project, server, slow_polls):
    project = idle_project
    async with project.worker():
        run = await project.start(flow(server, call("a", "build", id="1")))
        await on_a_timer(project, run)
    server.finish()
    async with project.worker():
        record = await project.wait(run.id)
    assert (record.output["result"], server.ledger()) == ({"built": "1"}, ["start 1", "end 1"])


async def test_a_killed_workers_tasks_are_not_in_doubt(idle_project, server):
    project = idle_project
    worker = project.spawn_worker()
    run = await project.start(flow(server, each("a", "build", concurrency=2)), rows=ids(3))
    await until(lambda: len(server.ledger()) == 2)

    async def recorded():
        return await outcomes(project, run) == ["running"] * 2

    await until(recorded)
    worker.kill()
    server.finish()
    async with project.worker():
        record = await project.wait(run.id)
    assert (record.output["succeeded"], sorted(server.ledger("start"))) == (3, ["start 0", "start 1", "start 2"])


@pytest.mark.parametrize("polls", ["quick", "slow"])
async def test_concurrency_bounds_a_tables_tasks(project, server, request, polls):
    if polls == "slow":
        request.getfixturevalue("slow_polls")
    run = await project.start(flow(server, each("a", "build", concurrency=2)), rows=ids(4))
    await until(lambda: len(server.ledger()) == 2)
    server.finish(1)
    await until(lambda: "start 2" in server.ledger())
    await asyncio.sleep(0.5)
    assert server.ledger()[2:] == ["end 1", "start 2"]
    server.finish()
    assert [row["built"] for row in (await project.wait(run.id)).output["rows"]] == ["0", "1", "2", "3"]
    assert len(server.ledger("start")) == 4


async def test_a_failed_row_starts_no_more_but_lets_running_tasks_end(project, server, slow_polls):
    server.finish("bad")
    run = await project.start(
        flow(server, each("a", "build", concurrency=2)), rows=[{"id": "bad"}, {"id": "1"}, {"id": "2"}]
    )

    async def failed():
        return "tool_error" in await outcomes(project, run)

    await until(failed)
    server.finish()
    error = (await project.wait(run.id)).error
    assert ("no such model" in error.message, await outcomes(project, run)) == (True, ["tool_error", "succeeded"])


async def test_an_agents_tool_is_a_task(project, server, claude, slow_polls):
    model = claude(lambda body: by_turn(reply(tool_use(_offered(body, "build"), {"id": "7"})), "Done.")(body))
    agent = {"id": "a", "type": "agent", "prompt": "Go.", "connections": ["acme"]}
    cancelled = await project.start(flow(server, agent))
    await until(server.ledger)
    await asyncio.sleep(0.5)
    await cancelled.cancel()
    await until(lambda: server.ledger("cancelled"))
    server.finish()
    assert (await project.run(None)).status == "completed"
    assert "built" in str(model.requests[-1]["messages"][-1])
    assert server.ledger() == ["start 7", "cancelled 7", "start 7", "end 7"]


def _offered(body, name):
    return next(tool["name"] for tool in body["tools"] if tool["name"].endswith(name))


async def test_a_tasks_question_outlasts_the_worker(idle_project, server):
    async with idle_project.worker():
        asked = await idle_project.run(flow(server, call("a", "deploy")))
    assert (asked.waiting[0].kind, "Where?" in asked.waiting[0].message) == ("question", True)
    async with idle_project.worker():
        record = await idle_project.decide(asked.id, "answer", value={"region": "eu"})
    assert (record.output["result"], server.ledger()) == ({"region": "eu"}, ["start deploy"])
    assert record.steps["a"].notes == []


@pytest.mark.parametrize("polls", ["quick", "slow"])
async def test_cancel_cancels_the_tasks_and_a_retry_starts_none_again(project, server, request, polls):
    if polls == "slow":
        request.getfixturevalue("slow_polls")
    run = await project.start(flow(server, each("a", "build")), rows=ids(2))

    async def recorded():
        return await outcomes(project, run) == ["running"] * 2

    await until(server.ledger)
    await until(recorded)
    await run.cancel()
    await until(lambda: len(server.ledger("cancelled")) == 2)
    assert (await project.wait(run.id)).status == "cancelled"
    assert ((await project.retry(run.id)).error.code, len(server.ledger("start"))) == ("outcome_unknown", 2)
    server.finish()
    assert (await project.retry(run.id, unknown="resend")).output["succeeded"] == 2


@pytest.mark.parametrize("unknown", ["keep", "resend"])
async def test_a_retry_carries_a_running_task_over(project, server, slow_polls, unknown):
    gate = {"id": "gate", "type": "approval", "message": "Go on?", "needs": []}
    run = await project.start(flow(server, call("a", "build", id="1"), gate))
    await on_a_timer(project, run)
    assert (await project.decide(run.id, "deny")).status == "failed"
    await project.runs.retry(run.id, unknown=unknown)
    server.finish()
    await project.wait(run.id)
    record = await project.decide(run.id, "approve")
    assert (record.status, server.ledger()) == ("completed", ["start 1", "end 1"])


async def test_cancel_reaches_the_task_of_a_sub_flow(project, server, slow_polls):
    project.write(flow(server, call("a", "build", id="1")), "inner")
    run = await project.start({"steps": [{"id": "s", "type": "flow", "flow": "inner"}]})
    await until(server.ledger)
    await asyncio.sleep(0.5)
    await run.cancel()
    await until(lambda: server.ledger() == ["start 1", "cancelled 1"])


async def test_polls_go_on_through_an_outage_until_patience_runs_out(project, server, monkeypatch):
    monkeypatch.setattr(tasks, "PATIENCE_SECONDS", 2)
    run = await project.start(flow(server, call("a", "build", id="1") | {"retry": {"attempts": 1}}))
    await until(server.ledger)
    await asyncio.sleep(0.5)
    server.kill()
    await asyncio.sleep(1)
    assert await outcomes(project, run) == ["running"]
    error = (await project.wait(run.id)).error
    assert (error.code, "cannot be followed" in error.message) == ("outcome_unknown", True)


async def test_the_steps_timeout_cancels_its_task(project, server):
    error = (await project.run(flow(server, call("a", "build", id="1") | {"timeout": 1}))).error
    assert (error.code, "within 1 s, and was cancelled" in error.message) == ("outcome_unknown", True)
    await until(lambda: server.ledger() == ["start 1", "cancelled 1"])


async def test_a_second_run_waits_for_the_task_that_has_its_once_key(project, server):
    first = await project.start(flow(server, call("a", "build", id="1") | {"once": "k"}, connection={"timeout": 2}))
    await until(server.ledger)
    await asyncio.sleep(5.5)  # Past the time for which an ordinary call claims its key.
    second = await project.start(None)
    await asyncio.sleep(1)
    server.finish()
    assert [(await project.wait(run.id)).status for run in (first, second)] == ["completed"] * 2
    assert server.ledger("start") == ["start 1"]


async def test_a_lost_task_is_started_again_only_if_it_reads(project, server):
    confirm = {"tool": "find", "arguments": {"id": "w"}, "found": "{{ result.found }}"}
    write = await project.start(flow(server, call("a", "build", id="w") | {"confirm": confirm}), name="write")
    read = await project.start(flow(server, call("a", "survey", id="r")), name="read")
    await until(lambda: len(server.ledger()) == 2)
    await asyncio.sleep(0.5)
    await asyncio.to_thread(server.restart)
    server.finish()
    error = (await project.wait(write.id)).error
    assert (error.code, "may still be running" in error.message) == ("outcome_unknown", True)
    assert (await project.wait(read.id)).output["result"] == {"built": "r"}
    assert sorted(server.ledger("start")) == ["start r", "start r", "start w"]


async def test_confirm_does_not_resend_a_write_whose_tasks_id_was_lost(project, server, monkeypatch):
    def lose(connection, result):
        if result.get("resultType") == "task":
            raise NoAnswerError("connection", "The connection ended.")

    monkeypatch.setattr("chainstay.clients.mcp.tasks.started", lose)
    confirm = {"tool": "find", "arguments": {"id": "1"}, "found": "{{ result.found }}"}
    error = (await project.run(flow(server, call("a", "build", id="1") | {"confirm": confirm, "timeout": 2}))).error
    assert (error.code, "may still be running" in error.message) == ("outcome_unknown", True)
    assert await until(server.ledger) == ["start 1"]


async def test_confirm_resends_a_write_that_the_server_need_not_run_as_a_task(project, server, monkeypatch):
    lost, send = iter([True]), Peer.send

    async def lose_the_first(self, delivery, method, params, *rest):
        if params.get("name") == "save" and next(lost, False):
            raise NoAnswerError("connection", "The connection ended.")
        return await send(self, delivery, method, params, *rest)

    monkeypatch.setattr(Peer, "send", lose_the_first)
    confirm = {"tool": "find", "arguments": {"id": "1"}, "found": "{{ result.found }}"}
    record = await project.run(flow(server, call("a", "save", id="1") | {"confirm": confirm, "timeout": 2}))
    assert (record.output["result"], record.steps["a"].attempts, server.ledger()) == ({"saved": "1"}, 2, ["save 1"])


async def test_a_write_with_confirm_is_a_task_where_the_server_requires_it(project, server):
    server.finish()
    confirm = {"tool": "find", "arguments": {"id": "{{ row.id }}"}, "found": "{{ result.found }}"}
    step = each("a", "build", confirm=confirm, once="{{ row.id }}", retry={"attempts": 1})
    record = await project.run(flow(server, step), rows=ids(3))
    assert (record.output["succeeded"], sorted(server.ledger("start"))) == (3, ["start 0", "start 1", "start 2"])


async def test_a_task_that_could_not_be_followed_is_picked_up_by_a_retry(project, server):
    project.connections({"acme": server.connection(writes="allow")})
    run = await project.start(flow(None, call("a", "build", id="1")))
    await until(server.ledger)
    await asyncio.sleep(0.5)
    project.connections({"acme": server.connection(writes="allow", tools=["find"])})
    assert (await project.wait(run.id)).error.code == "outcome_unknown"
    project.connections({"acme": server.connection(writes="allow")})
    server.finish()
    assert ((await project.retry(run.id)).status, server.ledger()) == ("completed", ["start 1", "end 1"])


def test_an_hours_polls_are_few_and_never_sooner_than_the_server_asks():
    now, gaps = 10.0, []
    while now < 3600:
        gaps.append(tasks.next_poll(now, now, 5, 0) - now)
        now += gaps[-1]
    assert (len(gaps) < 80, min(gaps) >= 5, max(gaps) <= 69) == (True, True, True)
    assert tasks.next_poll(1000, 1000, 1, 20) <= 1006
