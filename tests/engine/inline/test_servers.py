"""Tasks, questions, sessions, pauses and logins inside a loop."""

import uuid
from collections import Counter

import pytest

from chainstay.connections.pause import set_pause
from tests.activities.test_tasks import _server, on_a_timer, server, slow_polls  # noqa: F401
from tests.connections.test_logins import created, log_in
from tests.connections.test_pause import held
from tests.support.flows import call, called, create, flow, ids, loop
from tests.support.oauth_server import OAuthServer
from tests.support.project import until

SHAPES = {
    "call": lambda step: loop(step),
    "key": lambda step: loop(step, once="{{ row.id }}"),
    "group": lambda step: loop({"id": "group", "type": "flow", "steps": [step]}),
    "table": lambda step: loop(step | {"for_each": "{{ [row] }}"}),
}
shapes = pytest.mark.parametrize("around", SHAPES.values(), ids=SHAPES)


@shapes
async def test_tasks_are_followed_and_a_cancel_between_polls_reaches_them(project, server, slow_polls, around):  # noqa: F811
    server.finish(0)
    run = await project.start(flow(server, around(call("a", "build", id="{{ row.id ~ '' }}"))), rows=ids(3))
    await until(lambda: len(server.ledger("start")) == 3)
    await on_a_timer(project, run)
    await run.cancel()
    assert (await project.wait(run.id)).status == "cancelled"
    await until(lambda: sorted(server.ledger("cancelled")) == ["cancelled 1", "cancelled 2"], timeout=10)
    assert len(server.ledger("start")) == 3


@shapes
async def test_concurrency_bounds_the_tasks(project, server, around):  # noqa: F811
    step = around(call("a", "build", id="{{ row.id ~ '' }}")) | {"concurrency": 2}
    run = await project.start(flow(server, step), rows=ids(4))
    await until(lambda: len(server.ledger()) >= 2)
    server.finish(1)
    await until(lambda: "start 2" in server.ledger())
    assert "start 3" not in server.ledger()
    server.finish()
    assert ((await project.wait(run.id)).output["succeeded"], len(server.ledger("start"))) == (4, 4)


@shapes
async def test_each_row_gets_its_own_question(project, stateful, around):
    record = await project.run(flow(stateful, around(call("a", "ask", id="{{ row.id }}"))), rows=ids(2))
    for number, region in enumerate(["eu", "us"]):
        (wait,) = [wait for wait in record.waiting if f"for {number}?" in wait.message]
        record = await project.decide(record.id, "answer", id=wait.id, value={"region": region})
    assert ["eu" in str(row) for row in record.output["rows"]] == [True, False]
    assert called(stateful, "ask") == [0, 1]


@shapes
async def test_a_run_keeps_its_session_with_two_workers(project, stateful, around):
    async with project.worker():
        await project.connect()
        project.write(flow(stateful, around(call("a", "count")), call("last", "count")))
        for start in (0, 3, 6):
            assert (await project.run(None, rows=ids(9)[start : start + 3])).output["result"] == {"count": 4}
    assert list(Counter(each["session"] for each in stateful.calls()).values()) == [4] * 3


@shapes
async def test_a_pause_holds_the_rows(project, ledger, around):
    name = f"acme-{uuid.uuid4().hex[:8]}"
    project.connections({name: ledger.connection(writes="allow")})
    await set_pause(project.runs.client, name, "writes")
    run = await project.start({"steps": [around(create("save", "{{ row.id }}", connection=name))]}, rows=ids(20))
    await held(run)
    assert ledger.calls() == []
    assert project.cli("unpause", name).returncode == 0
    assert ((await project.wait(run.id)).output["succeeded"], called(ledger, "create")) == (20, [*range(20)])


@pytest.mark.parametrize("shape", ["key", "table"])
async def test_a_lapsed_login_holds_the_rows(project, shape):
    with OAuthServer(lapse_after=20) as sso:
        await log_in(project, sso)
        asked = await project.run(flow(None, SHAPES[shape](create("save", "{{ row.id }}"))), rows=ids(30))
        assert [(wait.kind, wait.step) for wait in asked.waiting] == [("login", "each")]
        await log_in(project, sso)
        record = await project.wait(asked.id, for_people=True)
    assert (record.output["succeeded"], created(sso)) == (30, [*range(30)])


@shapes
async def test_the_connections_notify_flow_hears_of_a_wait(project, ledger, around):
    project.write(flow(ledger, call("say", "echo", text="{{ input.run }} {{ input.step }} {{ input.kind }}")), "tell")
    written = flow(ledger, around(create("save", "{{ row.id }}")), writes="ask", connection={"notify": "tell"})
    record = await project.run(written, rows=ids(1))
    assert [each["arguments"] for each in ledger.calls()] == [{"text": f"{record.id} each approval"}]
