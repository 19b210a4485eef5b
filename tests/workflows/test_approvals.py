"""Nothing that needs a decision is sent without one."""

import asyncio
import json

import pytest
from temporalio.client import WorkflowFailureError, WorkflowUpdateFailedError

from chainstay.errors import ChainstayError
from tests.support.flows import call, called, each, flow, ids, value
from tests.support.project import until


def asking(ledger, *steps, **connection):
    return flow(ledger, *steps, writes="ask", connection=connection)


async def test_a_write_waits_and_is_audited_with_who_decided(project, ledger):
    record = await project.run(asking(ledger, call("write", "create", id="7")))
    [wait] = record.waiting
    assert wait.calls == [{"connection": "acme", "tool": "create", "arguments": {"id": 7}}]
    assert "`read_only`" in wait.message and "`writes: allow`" in wait.message
    assert ledger.calls() == []
    assert (await project.decide(record.id, "approve", reason="fine")).status == "completed"
    assert called(ledger, "create") == [7]
    lines = {line["kind"]: line for line in await project.audit(record.id)}
    assert (lines["decision"]["decided_by"], lines["decision"]["reason"]) == ("tester", "fine")
    expected = {"step": "write", "connection": "acme", "tool": "create", "arguments": {"id": 7}, "attempts": 1}
    assert (expected | {"outcome": "succeeded", "decided_by": "tester"}).items() <= lines["call"].items()


async def test_an_approval_covers_only_the_arguments_shown(project, ledger, monkeypatch):
    monkeypatch.setenv("NOTE", "shown")
    record = await project.run(asking(ledger, call("write", "create", id=1, note="${NOTE}")))
    monkeypatch.setenv("NOTE", "swapped")
    record = await project.decide(record.id, "approve")
    assert (record.waiting[0].calls[0]["arguments"]["note"], ledger.calls()) == ("swapped", [])


async def test_a_table_asks_once_per_step_and_the_audit_lists_every_row(project, ledger):
    record = await project.run(asking(ledger, each("first", "create"), each("second", "put")), rows=ids(30))
    [wait] = record.waiting
    assert (wait.count, len(wait.calls), ledger.calls()) == (30, 5, [])
    listed = [(line["row"], line["arguments"], line["outcome"]) for line in await project.audit(record.id)]
    assert listed == [(n + 1, {"id": n}, "awaiting_approval") for n in range(30)]
    record = await project.decide(record.id, "approve")
    assert (record.waiting[0].step, called(ledger, "create")) == ("second", list(range(30)))
    record = await project.decide(record.id, "deny", reason="wrong list")
    assert record.error.code == "denied" and "tester: wrong list" in record.error.message
    assert ledger.calls("put") == []


async def test_a_repeated_or_late_decision_changes_nothing(project, ledger):
    record = await project.run(asking(ledger, call("one", "create", id=1), call("two", "create", id=2)))
    first, workflow = record.waiting[0].id, project.runs.client.get_workflow_handle(record.id)
    await project.decide(record.id, "approve")
    for action in ("approve", "deny"):
        await workflow.signal("decide", {"action": action, "id": first})
        with pytest.raises(WorkflowUpdateFailedError):
            await workflow.execute_update("decide", {"action": action, "id": first})
    for malformed in ("approve", {"action": "yes"}, {"action": "approve", "wait": first}, None):
        with pytest.raises(WorkflowUpdateFailedError):
            await workflow.execute_update("decide", malformed)
    assert [wait.step for wait in (await project.wait(record.id)).waiting] == ["two"]
    await project.decide(record.id, "deny")
    with pytest.raises(ChainstayError, match="nothing to approve"):
        await project.decide(record.id, "approve")
    assert called(ledger, "create") == [1]


async def test_a_wait_outlasts_its_worker_but_not_its_deadline(idle_project, ledger):
    project, write = idle_project, call("write", "create", id="{{ input }}")
    async with project.worker():
        patient = await project.run(asking(ledger, write), 1, name="patient")
        hasty = await project.run(asking(ledger, write, approval_deadline=1.5), 2, name="hasty")
    await asyncio.sleep(1.6)
    for record in (patient, hasty):
        await project.runs.client.get_workflow_handle(record.id).signal("decide", {"action": "approve"})
    async with project.worker():
        assert (await project.wait(patient.id, for_people=True)).status == "completed"
        assert "the deadline" in (await project.wait(hasty.id, for_people=True)).error.message
    assert called(ledger, "create") == [1]


async def test_yes_approves_is_audited_and_does_not_carry_into_a_retry(project, ledger):
    ledger.fault(error="not now", tool="put", times=1)
    record = await project.run(asking(ledger, each("rows", "create"), call("last", "put", id=1)), rows=ids(2), yes=True)
    assert {line["decided_by"] for line in await project.audit(record.id)} == {"--yes"}
    assert [wait.step for wait in (await project.retry(record.id)).waiting] == ["last"]
    assert (called(ledger, "create"), called(ledger, "put")) == ([0, 1], [1])


async def test_the_stock_cli_starts_a_lone_call_sees_its_wait_and_approves(project, ledger, temporal):
    async def cli(*arguments):
        done = await asyncio.to_thread(temporal.cli, "workflow", *arguments, "--workflow-id", run_id, "-o", "json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    project.connections({"acme": ledger.connection()})
    run_id = queue = project.settings.task_queue
    given = json.dumps({"connection": "acme", "tool": "create", "arguments": {"id": 4, "note": "${HOME} {{ 1 }}"}})
    await cli("start", "--task-queue", queue, "--type", "mcp_call", "--input", given)
    await project.wait(run_id)
    [status] = (await cli("query", "--name", "status"))["queryResult"]
    assert (status["status"], status["waiting"][0]["kind"], ledger.calls()) == ("waiting", "approval", [])
    await cli("update", "execute", "--name", "decide", "--input", '{"action": "approve"}')
    assert (await cli("result"))["result"]["result"] == {"id": 4, "note": "${HOME} {{ 1 }}"}


async def test_workflow_input_can_neither_approve_nor_define_anything(project, ledger):
    approved = await project.run(asking(ledger, call("write", "create", id=1)), yes=True)
    run = (await project.runs.get(approved.id).view()).run
    lone = {"connection": ledger.connection(writes="allow"), "tool": "create", "arguments": {"id": 2}}
    for number, (kind, *arguments) in enumerate(
        [
            ("flow", None, {"launch": f"{run.journal}/launch-0"}),
            ("flow", None, {"run": run.model_dump(), "plan": [], "input": {}}),
            ("flow", None, {"options": {"approved_by": "me"}}),
            ("mcp_call", lone),
            ("mcp_call", lone | {"connection": "mine", "connections": {"mine": lone["connection"]}}),
            ("mcp_call", lone | {"connection": ledger.url}),
            ("http", {"url": ledger.url}),
        ]
    ):
        with pytest.raises(WorkflowFailureError) as failure:
            await project.runs.client.execute_workflow(
                kind, args=arguments, id=f"{approved.id}-{number}", task_queue=project.settings.task_queue
            )
        assert failure.value.cause.type in ("invalid_input", "invalid_flow", "blocked")
    assert called(ledger, "create") == [1]


async def test_the_approval_node_is_a_checkpoint(project, ledger):
    check = {"id": "check", "type": "approval", "message": "Ship {{ input }}?"}
    chain = flow(ledger, check, call("ship", "create", id="{{ input }}"), output="{{ steps.check }}")
    yes, no = await project.run(chain, 1), await project.run(None, 2)
    assert (yes.waiting[0].message, ledger.calls()) == ("Ship 1?", [])
    assert (await project.decide(yes.id, "approve")).output == {"approved": True, "by": "tester", "reason": ""}
    assert (await project.decide(no.id, "deny")).error.code == "denied"
    assert called(ledger, "create") == [1]


@pytest.mark.parametrize("nested", [False, True], ids=["own", "sub-flow"])
async def test_a_notify_flow_hears_of_a_wait_once(project, ledger, nested):
    project.write(flow(ledger, call("say", "echo", text="{{ input.run }} {{ input.step }} {{ input.kind }}")), "tell")
    project.write(asking(ledger, each("write", "create"), notify="tell"), "inner")
    outer = flow(None, {"id": "sub", "type": "flow", "flow": "inner", "rows": "{{ rows }}"})
    record = await project.run(outer if nested else None, name="outer" if nested else "inner", rows=ids(3))
    told = [{"text": f"{record.id} write approval"}]
    assert [each["arguments"] for each in ledger.calls()] == told, "told before the run counts as waiting"
    assert (await project.decide(record.id, "approve")).status == "completed"
    assert ([each["arguments"] for each in ledger.calls("echo")], called(ledger, "create")) == (told, [0, 1, 2])


@pytest.mark.parametrize(
    ("tell", "said"),
    [
        (call("say", "fail", message="no signal"), "no signal"),
        (call("say", "put", id=1), "cannot wait"),
        (None, "no flow"),
    ],
    ids=["fails", "would-wait", "missing"],
)
async def test_a_notification_that_fails_is_only_noted(project, ledger, tell, said):
    if tell:
        project.write(asking(ledger, tell, notify="tell"), "tell")
    run = await project.start(asking(ledger, call("write", "create", id=1), value("end", x=1), notify="tell"))

    async def notes():
        step = (await run.view()).record.steps.get("write")
        return step and step.notes

    assert said in (await until(notes))[0]
    assert (await project.decide(run.id, "approve")).status == "completed"
    assert (called(ledger, "create"), ledger.calls("put")) == ([1], [])
