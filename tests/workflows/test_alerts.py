"""`on_failure` starts once, whatever the cause, and changes nothing about the run."""

import json

import pytest

from tests.support.flows import call, create, each, flow, ids, sub_flow, value

FAIL = {"id": "bad", "type": "fail", "message": "It broke."}


@pytest.fixture
def alerts(project, ledger):
    project.write(flow(ledger, call("post", "create", id=-1, note="said {{ input | tojson }}")), "alert")
    project.connections(on_failure="alert")
    notes = lambda: (each["arguments"].get("note") for each in ledger.calls("create"))  # noqa: E731
    return lambda: [json.loads(note.removeprefix("said ")) for note in notes() if note]


async def test_a_failed_run_is_told_once_and_so_is_its_retry(project, alerts):
    record = await project.run(flow(None, FAIL))
    assert (record.status, record.error.code, record.notes) == ("failed", "failed", [])
    assert alerts() == [
        {
            "run": record.id,
            "flow": "flow",
            "status": "failed",
            "error": record.error.model_dump(exclude={"details"}),
            "failed_rows": 0,
            "url": f"http://127.0.0.1:8240/runs/{record.id}",
        }
    ]
    await project.retry(record.id)
    assert len(alerts()) == 2


async def test_failed_rows_in_sub_flows_give_one_alert(project, ledger, alerts):
    ledger.fault(error="busy", tool="put", where={"id": 1})
    project.write(flow(ledger, each("write", "put", continue_on_error=True)), "inner")
    record = await project.run(flow(None, sub_flow("sub", "inner", rows="{{ rows }}", for_each=[1, 2])), rows=ids(3))
    [told] = alerts()
    assert (record.status, told["status"], told["failed_rows"]) == ("completed", "completed", 2)
    assert (told["error"]["code"], told["error"]["step"]) == ("tool_error", "sub")


@pytest.mark.parametrize(
    ("written", "code"),
    [
        (flow(None, value("a"), inputs={"needed": {}}), "invalid_input"),
        (flow(None, value("a"), output="{{ input.nothing }}"), "template"),
        (flow(None, {"id": "a", "type": "no_such_type"}), "invalid_flow"),
        ("steps: [", "invalid_flow"),
        (None, "invalid_flow"),
    ],
)
async def test_a_run_that_fails_outside_its_steps_is_told(project, alerts, written, code):
    record = await project.run(written)
    assert [each["error"]["code"] for each in alerts()] == [record.error.code] == [code]


async def test_a_flow_names_its_own_or_none_even_when_it_is_broken(project, alerts):
    await project.run(flow(None, FAIL, on_failure=None))
    assert alerts() == []
    project.connections()
    await project.run(flow(None, {"id": "a", "type": "no_such_type"}, on_failure="alert"))
    assert len(alerts()) == 1


async def test_what_is_no_failure_starts_none(project, ledger, alerts):
    review = {"id": "ok", "type": "approval", "message": "?", "for_each": [1, 2]}
    await project.run(flow(None, FAIL), dry_run=True)
    await project.run(flow(None, FAIL, value("instead") | {"catches": ["bad"], "recover": True}))
    await project.decide((await project.run(flow(None, review))).id, "deny")
    record = await project.run(None)
    await project.runs.get(record.id).cancel()
    assert ((await project.wait(record.id, for_people=True)).status, alerts()) == ("cancelled", [])


async def test_a_write_in_doubt_is_told_although_the_flow_goes_on(project, ledger, alerts):
    ledger.fault(status=503, ran=True, tool="create", where={"id": 1})
    await project.run(flow(ledger, create("write", 1, continue_on_error=True)))
    assert [(each["error"]["code"], each["failed_rows"]) for each in alerts()] == [("outcome_unknown", 1)]


@pytest.mark.parametrize(
    ("last", "said"),
    [(FAIL, "It broke."), ({"id": "a", "type": "approval", "message": "?"}, "cannot wait"), (None, "no flow")],
)
async def test_an_alert_that_fails_is_noted_and_starts_no_other(project, ledger, last, said):
    if last:
        project.write(flow(ledger, create("post", 1), last, on_failure="alert"), "alert")
    project.connections(on_failure="alert")
    record = await project.run(flow(None, FAIL | {"message": "The cause."}))
    [note] = record.notes
    assert "The cause." in record.error.message and said in note and len(ledger.calls("create")) == bool(last)


async def test_two_runs_under_one_id_are_each_told(project, alerts):
    project.write(flow(None, FAIL))
    queue = project.settings.task_queue
    for _ in range(2):
        await project.runs.client.start_workflow("flow", id=queue, task_queue=queue)
        await project.wait(queue)
    assert len(alerts()) == 2
