"""Sub-flows on a Temporal whose ids hold 255 characters, as on PostgreSQL."""

import random

import pytest
from temporalio.worker import Worker

from chainstay import limits
from chainstay.clients.workflow_ids import child_id
from chainstay.protocol.messages import Options, Run
from chainstay.protocol.names import LONGEST_ID
from tests.support.flows import call, called, flow
from tests.support.own_workflows import Calling
from tests.support.project import until
from tests.support.temporal import Temporal


@pytest.fixture(scope="module")
def temporal(tmp_path_factory):
    with Temporal(tmp_path_factory.mktemp("temporal"), {"limit.maxIDLength": LONGEST_ID}) as server:
        yield server


def run_named(name, depth):
    return Run(id=name, flow="f", definition="d", journal="j", root="j", options=Options(depth=depth))


def test_ids_fit_differ_and_are_plain_while_they_can_be():
    chance, seen = random.Random(1), {}
    for number in range(200):
        name = f"{number}-" + "".join(chance.choices("ab/~é語", k=chance.randrange(300)))
        name = name.encode()[:LONGEST_ID].decode(errors="ignore")
        for depth in range(limits.FLOW_DEPTH + 1):
            whole, name = f"{name}/0123456789abcdef-7", child_id(run_named(name, depth), "0123456789abcdef-7")
            assert len(name.encode()) <= LONGEST_ID
            assert name == whole or len(whole.encode()) > LONGEST_ID
            assert seen.setdefault(name, whole) == whole


@pytest.mark.parametrize("run_id", ["short", "a/b/" + "c" * 150, "x" * LONGEST_ID], ids=["short", "slashes", "longest"])
async def test_the_deepest_sub_flow_notifies_waits_and_keeps_its_session(project, ledger, stateful, run_id):
    project.write(flow(ledger, call("say", "echo", text="{{ input.run }}")), "tell")
    steps = [call("before", "count"), call("write", "create", id=1), call("after", "count")]
    connection = {"notify": "tell", "session": "run"}
    project.write(flow(stateful, *steps, writes="ask", connection=connection), f"level{limits.FLOW_DEPTH}")
    for depth in range(limits.FLOW_DEPTH):
        project.write(flow(None, {"id": "sub", "type": "flow", "flow": f"level{depth + 1}"}), f"level{depth}")
    await project.runs.start("level0", id=run_id)
    record = await project.wait(run_id)
    assert record.status == "waiting", record.error
    assert [each["arguments"]["text"] for each in await until(lambda: ledger.calls("echo"))] == [run_id]
    while record.status == "waiting":
        record = await project.decide(run_id, "approve")
    assert (record.status, called(stateful, "create")) == ("completed", [1])
    assert len({each["session"] for each in stateful.calls()}) == 1
    listed = [each async for each in project.runs.recent() if each.id.startswith(run_id[:100])]
    assert [each.id for each in listed] == [run_id]


async def test_a_workflow_with_the_longest_id_can_call_a_tool(idle_project, ledger):
    idle_project.connections({"acme": ledger.connection(writes="allow")})
    client, queue = idle_project.runs.client, idle_project.settings.task_queue
    async with Worker(client, task_queue=queue, workflows=[Calling]):
        await client.execute_workflow(Calling.run, args=["create", {"id": 1}], id="語" * 85, task_queue=queue)
    assert called(ledger, "create") == [1]
