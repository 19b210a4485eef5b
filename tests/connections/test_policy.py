"""What may be sent, on single calls and on rows, judged by the server's ledger."""

import pytest

from tests.support.flows import call, called, each, flow, ids, value
from tests.support.project import until

DENY = {"tool": "*", "action": "deny", "reason": "not today"}
ASK = {"tool": "*", "action": "ask", "reason": "look first"}


@pytest.mark.parametrize("rows", [False, True], ids=["single", "rows"])
async def test_the_first_refusal_in_the_gates_order_is_the_one_given(project, ledger, rows):
    policy = {"active": False, "tools": ["get"], "guardrails": [ASK, DENY], "writes": "deny"}
    for tool, lifted, code, said in [
        ("governed", None, "blocked", "`active: false`"),
        ("governed", "active", "blocked", "not in the `tools`"),
        ("governed", "tools", "blocked", "`agent`"),
        ("create", None, "denied", "not today"),
        ("create", "guardrails", "denied", "`writes: deny`"),
    ]:
        policy.pop(lifted, None)
        project.connections({"acme": ledger.connection(**policy)})
        step = each("step", tool) if rows else call("step", tool, id=1)
        record = await project.run({"steps": [step]}, rows=ids(2), yes=True)
        assert record.error.code == code and said in record.error.message
    assert ledger.calls() == []


async def test_data_cannot_name_a_connection_that_is_not_declared(project, ledger):
    step = call("step", "get", id=1) | {"connection": "{{ input.to }}"}
    for to in (ledger.url, ledger.connection()):
        assert (await project.run(flow(ledger, step), {"to": to})).error.code == "blocked"
    assert ledger.calls() == []


async def test_a_governed_write_is_blocked_whatever_vouches_for_it(project, ledger):
    record = await project.run(flow(ledger, call("step", "governed", id=1), connection={"read_only": ["*"]}), yes=True)
    assert (record.error.code, ledger.calls()) == ("blocked", [])


async def test_reads_and_vouched_tools_need_no_approval(project, ledger):
    steps = call("read", "get", id=1), call("vouched", "create", id=2), call("write", "put", id=3)
    record = await project.run(flow(ledger, *steps, writes="ask", connection={"read_only": ["cre*"]}))
    assert [wait.step for wait in record.waiting] == ["write"]
    assert [each["tool"] for each in ledger.calls()] == ["get", "create"]


async def test_guardrails_judge_each_row_by_its_converted_arguments(project, ledger):
    rules = [
        DENY | {"when": "{{ arguments.id == 1 }}"},
        ASK | {"when": "{{ arguments.id >= 3 and not annotations.readOnlyHint }}"},
        DENY | {"tool": "put"},
    ]
    rows = each("rows", "create", continue_on_error=True)
    record = await project.run(flow(ledger, rows, connection={"guardrails": rules}), rows=ids(5))
    [wait] = record.waiting
    assert wait.count == 2 and "look first" in wait.message
    assert set(called(ledger, "create")) <= {0, 2}
    record = await project.decide(record.id, "approve")
    assert called(ledger, "create") == [0, 2, 3, 4]
    assert record.output["rows"][1]["_error_code"] == "denied"


async def test_a_tables_request_gives_every_reason_for_it(project, ledger):
    rules = [ASK | {"when": "{{ arguments.id == 11 }}"}]
    chain = flow(ledger, each("rows", "create"), writes="ask", connection={"guardrails": rules})
    [wait] = (await project.run(chain, rows=ids(12))).waiting
    assert "look first" in wait.message and '{"id":11}' in wait.message


@pytest.mark.parametrize("when", ["{{ arguments.amount > 5 }}", "{{ arguments.id }}", "{{ arguments.id > 'a' }}"])
async def test_a_rule_that_cannot_be_evaluated_denies(project, ledger, when):
    chain = flow(ledger, call("step", "get", id=1), connection={"guardrails": [ASK | {"when": when}]})
    record = await project.run(chain, yes=True)
    assert (record.error.code, ledger.calls()) == ("denied", [])
    assert "cannot be evaluated" in record.error.message


async def test_a_fallback_does_not_go_round_a_refusal(project, ledger):
    fallback = value("fallback", x=1) | {"catches": ["step"], "recover": True}
    record = await project.run(flow(ledger, call("step", "create", id=1), fallback, writes="deny"))
    assert record.error.code == "denied"


async def test_an_edited_policy_applies_in_the_middle_of_a_table(project, ledger):
    rows = each("rows", "slow_create", concurrency=2, arguments={"id": "{{ row.id }}", "seconds": 0.1})
    run = await project.start(flow(ledger, rows), rows=ids(400))
    await until(ledger.calls)
    project.write(flow(ledger, rows, writes="deny"))
    record = await project.wait(run.id)
    assert record.error.code == "denied"
    assert len(ledger.calls()) == record.steps["rows"].rows.succeeded < 400


async def test_a_policy_tightened_during_a_wait_outweighs_the_approval(project, ledger):
    record = await project.run(flow(ledger, call("step", "create", id=1), writes="ask"))
    project.write(flow(ledger, call("step", "create", id=1), writes="deny"))
    assert ((await project.decide(record.id, "approve")).error.code, ledger.calls()) == ("denied", [])
