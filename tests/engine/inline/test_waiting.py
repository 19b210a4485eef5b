"""Rows that wait hold up no other, and cost little to come back to."""

import pytest

from chainstay.engine import queries
from chainstay.protocol import names
from tests.support.flows import call, called, create, flow, ids, loop, value
from tests.support.project import until

SAVE = create("save", "{{ row.id }}")
ASK = {"id": "ask", "type": "approval", "message": "Go on?"}


async def test_an_event_reaches_its_row_while_another_waits_for_a_person(project, ledger):
    paid = {"id": "paid", "type": "wait_for", "event": "paid", "when": "row.id == 1"}
    record = await project.run(flow(ledger, loop(ASK | {"when": "row.id == 0"}, paid, SAVE)), rows=ids(2))
    await project.runs.client.get_workflow_handle(record.id).signal("event", {"event": "paid"})
    await until(lambda: called(ledger, "create") == [1], timeout=20)
    assert (await project.decide(record.id, "approve")).output["succeeded"] == 2


async def test_hundreds_of_rows_that_poll_hold_up_neither_later_rows_nor_their_wait(project, ledger):
    poll = value("poll", x=1) | {"when": "row.id < 600", "repeat": {"until": False, "every": "50ms", "max": 10_000}}
    run = await project.start(flow(ledger, loop(poll, SAVE, ASK)), rows=ids(602))

    async def shown():
        return (await run.view()).record.waiting

    assert ((await until(shown))[0].rows, called(ledger, "create")) == ([(601, 602)], [600, 601])
    await run.cancel()
    assert (await project.wait(run.id, for_people=True)).status == "cancelled"


async def test_a_pass_gets_beyond_more_waiting_rows_than_fit_in_a_slice(project, monkeypatch):
    monkeypatch.setattr("chainstay.engine.batch_context.SLICE_SECONDS", 0.1)
    record = await project.run({"steps": [loop(value("x", y=1), ASK)]}, rows=ids(1500))
    assert sum(wait.count for wait in record.waiting) == 1500


@pytest.mark.parametrize("passes", ["one", "many"])
@pytest.mark.parametrize("keyed", [{}, {"once": "{{ row.id }}"}])
async def test_a_row_that_polls_does_not_go_through_its_earlier_rounds_again(project, monkeypatch, passes, keyed):
    judged, judge = [], queries.BY_NAME[names.JUDGE_ROUND]
    monkeypatch.setitem(queries.BY_NAME, names.JUDGE_ROUND, lambda *given: judged.append(1) or judge(*given))
    if passes == "many":
        monkeypatch.setattr("chainstay.engine.row_scheduler._SHORT_WAIT", 0)
    poll = value("count", n="{{ (previous.n or 0) + 1 }}") | {"repeat": {"until": "result.n == 12", "every": "30ms"}}
    record = await project.run({"steps": [loop(poll, **keyed)]}, rows=ids(2))
    assert ([row["n"] for row in record.output["rows"]], len(judged)) == ([12, 12], 24)


async def test_a_sub_flow_that_sleeps_goes_on_while_another_branch_is_at_work(project, ledger):
    ledger.fault(hold=True, tool="get")
    group = {"id": "group", "type": "flow", "needs": [], "steps": [SAVE | {"delay_before": "200ms"}]}
    run = await project.start(flow(ledger, loop(call("get", "get", id=1), group)), rows=ids(1))
    await until(lambda: called(ledger, "create") == [0], timeout=20)
    ledger.clear_faults()
    assert (await project.wait(run.id)).status == "completed"
