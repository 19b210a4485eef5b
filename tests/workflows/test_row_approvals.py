"""An `approval` step with `for_each`: a person approves, rejects or corrects each row."""

import pytest

from chainstay.errors import ChainstayError
from chainstay.protocol.decisions import Decision
from tests.support.flows import called, create, each, flow, ids, sub_flow

EDIT = {"id": {"type": "integer", "minimum": 0}}
REVIEW = {"id": "review", "type": "approval", "for_each": "{{ rows }}", "message": "Pay {{ row.id }}?", "edit": EDIT}
PAY = each("pay", "create", over="steps.review.rows")


def approve(**cells):
    return {"action": "approve", "cells": cells}


def reject(reason=""):
    return {"action": "deny", "reason": reason}


async def test_one_decision_approves_corrects_and_rejects_and_leaves_the_rest(project, ledger):
    record = await project.run(flow(ledger, REVIEW | {"where": "row.id > 0"}, PAY), rows=ids(6))
    [wait] = record.waiting
    assert (wait.rows, wait.edit, wait.calls[0]["cells"]) == ([(2, 6)], EDIT, {"id": "1"})

    record = await project.decide(
        record.id, "approve", only=[], rows={2: approve(), 3: approve(id="42"), 4: reject("a duplicate")}
    )
    assert (record.waiting[0].rows, record.waiting[0].follows, ledger.calls()) == ([(5, 6)], wait.id, [])
    record = await project.decide(record.id, "deny", rows={6: approve()})

    assert (record.status, called(ledger, "create")) == ("completed", [0, 1, 5, 42])
    counts = record.steps["review"].rows
    assert (counts.succeeded, counts.failed, counts.rejected, counts.skipped) == (3, 2, 2, 1)
    rejected = record.output["rows"][3]
    assert (rejected["_error_code"], rejected["_error"]) == ("denied", "Denied by tester: a duplicate")
    lines = {line["row"]: line for line in await project.audit(record.id) if line.get("tool") == "approval"}
    assert (lines[3]["edits"], lines[3]["decided_by"]) == ({"id": {"from": "2", "to": 42}}, "tester")
    assert (lines[4]["outcome"], lines[4]["reason"]) == ("denied", "a duplicate")


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ({1: approve(id="4x")}, "row 1, id: "),
        ({1: approve(id=-1)}, "row 1, id: "),
        ({1: approve(name="x")}, "does not have 'name' among"),
        ({9: approve()}, "not on row 9"),
        ({1: {"action": "retry"}}, "cannot retry row 1"),
        ({1: reject() | {"cells": {"id": 1}}}, "only with an approval"),
        ({}, "no row to decide"),
    ],
)
async def test_a_decision_that_does_not_fit_changes_nothing(project, ledger, rows, problem):
    record = await project.run(flow(ledger, REVIEW, PAY), rows=ids(2))
    decision = Decision(action="approve", only=[], rows=rows)
    with pytest.raises(ChainstayError, match=problem):
        await project.runs.get(record.id).decide(decision)
    await project.runs.client.get_workflow_handle(record.id).signal("decide", decision)  # Unchecked, as from Temporal.
    await project.runs.client.get_workflow_handle(record.id).query("status")
    assert (await project.wait(record.id)).waiting[0].rows == [(1, 2)]
    assert ((await project.decide(record.id, "approve")).status, called(ledger, "create")) == ("completed", [0, 1])


@pytest.mark.parametrize("reload", [False, True])
async def test_a_retry_keeps_rejections_and_corrections_even_with_yes(project, ledger, reload):
    first = {"id": "first", "type": "set", "for_each": "{{ rows }}", "values": {"share": "{{ 1 / (row.id | int) }}"}}
    steps = first | {"continue_on_error": True}, REVIEW | {"for_each": "{{ steps.first.rows }}"}, PAY
    record = await project.run(flow(ledger, *steps), rows=ids(4))
    record = await project.decide(record.id, "approve", rows={2: reject(), 3: approve(id=20)})
    assert called(ledger, "create") == [3, 20]

    if reload:
        project.write(flow(ledger, first | {"values": {"share": "{{ 1 / (row.id | int or 1) }}"}}, *steps[1:]))
    record = await project.retry(record.id, approved_by="--yes", reload=reload)
    assert (record.status, called(ledger, "create")) == ("completed", [0] * reload + [3, 20])
    assert record.output["rows"][1]["_error_code"] == "denied"


async def test_rows_that_the_deadline_denied_are_asked_about_again(project, ledger):
    record = await project.run(flow(ledger, REVIEW | {"deadline": "4s"}, PAY), rows=ids(3))
    await project.runs.get(record.id).decide(Decision(action="approve", only=[], rows={1: approve(), 2: reject()}))
    record = await project.wait(record.id, for_people=True)
    counts = record.steps["review"].rows
    assert (record.status, counts.failed, counts.rejected, called(ledger, "create")) == ("completed", 2, 1, [0])
    record = await project.retry(record.id, approved_by="--yes")
    assert (record.status, called(ledger, "create")) == ("completed", [0, 2])


async def test_rows_are_decided_each_in_its_own_way_at_a_connections_gate(project, ledger):
    record = await project.run(flow(ledger, each("pay", "create", continue_on_error=True), writes="ask"), rows=ids(3))
    record = await project.decide(record.id, "approve", rows={2: reject("no")})
    assert (record.output["rows"][1]["_error"], called(ledger, "create")) == ("Denied by tester: no", [0, 2])


async def test_a_wait_inside_a_rows_sub_flow_takes_that_rows_decision(project, ledger):
    project.write(flow(ledger, create("pay", "{{ input.id }}"), writes="ask"), "inner")
    step = sub_flow("sub", "inner", for_each="{{ rows }}", input="{{ row }}", continue_on_error=True)
    record = await project.run(flow(None, step), rows=ids(1))
    record = await project.decide(record.id, "approve", only=[], rows={1: reject("no")})
    assert (record.output["rows"][0]["_error_code"], ledger.calls()) == ("denied", [])


async def test_a_cell_is_corrected_from_the_command_line(project, ledger):
    project.write(flow(ledger, REVIEW, PAY))
    (project.directory / "rows.csv").write_text("id\n1\n2\n")
    assert project.cli("run", "flow", "--rows", "rows.csv", "--id", project.settings.task_queue).returncode == 3
    typo = project.cli("approve", project.settings.task_queue, "--only", "2", "--set", "id=2o")
    assert typo.returncode == 2 and "row 2, id: " in typo.stderr
    assert project.cli("approve", project.settings.task_queue, "--only", "2", "--set", "id=20").returncode == 3
    assert project.cli("deny", project.settings.task_queue).returncode == 0
    assert called(ledger, "create") == [20]
