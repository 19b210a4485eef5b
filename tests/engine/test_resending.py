"""When a call is sent again: after a fault, a cancel or a retry."""

import pytest

from tests.support.flows import call, called, each, flow, ids, value
from tests.support.project import until


@pytest.mark.parametrize(
    ("tool", "fault", "code", "sent"),
    [
        ("create", {"status": 429, "retry_after": 0}, None, 1),
        ("create", {"status": 503, "ran": True}, "outcome_unknown", 1),
        ("create", {"garble": True}, "outcome_unknown", 1),
        ("create", {"hold": True}, "outcome_unknown", 1),
        ("put", {"status": 503, "ran": True}, None, 2),
        ("get", {"hold": True}, None, 2),
        ("get", {"error": "no"}, "tool_error", 1),
        ("get", {"status": 401}, "auth", 0),
        ("get", {"rpc_error": -32000, "message": "no"}, "tool_error", 1),
    ],
)
async def test_what_is_sent_again(project, ledger, tool, fault, code, sent):
    ledger.fault(tool=tool, times=1, **fault)
    record = await project.run(flow(ledger, call("one", tool, id=1) | {"timeout": "1s" if "hold" in fault else "30s"}))
    assert (record.error and record.error.code, len(ledger.calls())) == (code, sent)


async def test_attempts_run_out_and_retry_after_is_honoured(project, ledger):
    ledger.fault(tool="get", status=429, retry_after=1)
    record = await project.run(
        flow(ledger, call("one", "get", id=1) | {"retry": {"attempts": 2, "initial_interval": 0}})
    )
    first, second = (each["time"] for each in ledger.events("refused"))
    assert (record.error.code, record.steps["one"].attempts, second - first >= 1) == ("rate_limited", 2, True)


async def test_the_call_key_is_the_same_for_every_attempt_and_differs_by_row(project, ledger):
    ledger.fault(tool="put", status=503, ran=True, where={"id": 0}, times=1)
    step = each("set", "put", concurrency=1) | {"arguments": {"id": "{{ row.id }}", "value": "{{ run.call_key }}"}}
    await project.run(flow(ledger, step), rows=ids(2))
    assert (len(ledger.calls()), len({tuple(each["arguments"].values()) for each in ledger.calls()})) == (3, 2)
    assert len({each["arguments"]["value"] for each in ledger.calls()}) == 2


@pytest.mark.parametrize("step", [call("write", "create", id=0), each("write", "create", concurrency=1)])
async def test_cancel_reaches_the_call_and_records_the_write_as_unknown(project, ledger, step):
    ledger.fault(hold=True, tool="create")
    handle = await project.start(flow(ledger, step, call("later", "get", id=1)), rows=ids(3))
    await until(ledger.calls)
    await handle.cancel()
    record = await project.wait(handle.id)
    await until(lambda: ledger.events("cancelled"))
    assert (record.status, record.steps["write"].error.code) == ("cancelled", "outcome_unknown")
    assert [line["outcome"] for line in await project.audit(record.id)] == ["outcome_unknown"]
    ledger.clear_faults()
    assert (await project.retry(record.id)).error.code == "outcome_unknown"
    assert (called(ledger, "create").count(0), ledger.calls("get")) == (1, [])
    assert (await project.retry(record.id, unknown="resend")).status == "completed"
    assert called(ledger, "create").count(0) == 2


async def test_retry_redoes_no_finished_step_in_any_branch(project, ledger):
    ledger.fault(error="busy", tool="get", times=1)
    side = call("side", "create", id=2) | {"needs": []}
    read = call("read", "get", id=1) | {"needs": ["write", "side"]}
    record = await project.run(flow(ledger, call("write", "create", id=1), side, read, call("last", "create", id=3)))
    assert (await project.retry(record.id)).status == "completed"
    assert (called(ledger, "create"), called(ledger, "get")) == ([1, 2, 3], [1, 1])
    assert [line["step"] for line in await project.audit(record.id)][2:] == ["read", "read", "last"]


async def test_retry_after_terminate_has_only_the_journal_and_repeats_nothing(project, ledger):
    ledger.fault(hold=True, tool="create", where={"id": 2})
    handle = await project.start(
        flow(ledger, call("a", "create", id=1), call("b", "create", id=2), value("c", done=True))
    )
    await until(lambda: len(ledger.calls()) == 2)
    await project.runs.client.get_workflow_handle(handle.id).terminate()
    assert (await project.retry(handle.id, unknown="skip")).output == {"done": True}
    assert called(ledger, "create") == [1, 2]


async def test_a_write_whose_result_cannot_be_used_is_not_sent_again(project, ledger):
    record = await project.run(flow(ledger, call("write", "create", id=1) | {"select": "nope"}))
    assert (record.error.code, (await project.retry(record.id)).error.code) == ("template", "template")
    assert called(ledger, "create") == [1]


def reshaped(ledger, javascript, **fields):
    """Looks rows up, lets a script move and change those that succeeded, writes them, and writes a summary."""
    ledger.fault(error="busy", tool="get", where={"id": 1}, times=1)
    script = {"id": "keep", "type": "script", "with": {"all": "{{ steps.look.rows }}"}, "javascript": javascript}
    summary = call("summary", "put", id="{{ steps.add.succeeded }}")
    add = each("add", "create", over="steps.keep.result", **fields)
    return flow(ledger, each("look", "get", continue_on_error=True), script, add, summary)


@pytest.mark.parametrize(
    "javascript",
    [
        "return all",
        "return all.filter(r => r._success).reverse()",
        "const ok = all.filter(r => r._success); return ok.map(r => ({id: r.id, of: ok.length}))",
    ],
)
async def test_retry_of_a_completed_run_redoes_failed_rows_and_what_follows(project, ledger, javascript):
    record = await project.run(reshaped(ledger, javascript), rows=ids(4))
    assert called(ledger, "create") == [0, 2, 3]
    record = await project.retry(record.id)
    assert (called(ledger, "get"), called(ledger, "create"), called(ledger, "put")) == (
        [0, 1, 1, 2, 3],
        [0, 1, 2, 3],
        [3],
    )
    assert record.steps["add"].rows.succeeded == 4
    assert "would now differ" in record.steps["summary"].notes[0]


async def test_retry_sends_nothing_when_written_rows_cannot_be_recognised(project, ledger):
    javascript = "const ok = all.filter(r => r._success); return ok.map(r => ({id: r.id, of: `${ok.length}`}))"
    chain = reshaped(ledger, javascript, arguments={"id": "{{ row.id }}", "note": "{{ row.of }}"})
    record = await project.retry((await project.run(chain, rows=ids(4))).id)
    assert (record.error.code, called(ledger, "create")) == ("blocked", [0, 2, 3])
