"""No write is made twice and none is reported without being made, through retries and resets."""

import asyncio

import pytest

from tests.support.flows import CONFIRM, call, called, create, each, flow, ids, sub_flow, value
from tests.support.project import until

LENIENT = {"continue_on_error": True}


async def test_first_only_writes_once_although_another_row_is_first_in_the_retry(project, ledger):
    ledger.fault(refuse="busy", tool="get", where={"id": 0}, times=1)
    chain = flow(ledger, each("look", "get", **LENIENT), each("add", "create", over="steps.look.rows", first_only=True))
    record = await project.retry((await project.run(chain, rows=ids(3))).id)
    assert (record.output["succeeded"], called(ledger, "create")) == (3, [1])


async def test_a_write_is_known_after_a_retry_that_did_not_have_its_row(project, ledger):
    listing = call("list", "list_items") | LENIENT
    add = each("add", "create", over="steps.list.result.items | default([])")
    ledger.fault(refuse="busy", tool="get", times=2)
    record = await project.run(flow(ledger, listing, add, call("last", "get", id=1)))
    ledger.fault(refuse="down", tool="list_items", times=1)
    assert (await project.retry(record.id, from_step="list")).steps["add"].rows.succeeded == 0
    record = await project.retry(record.id)
    assert (record.status, record.steps["add"].rows.succeeded, called(ledger, "create")) == ("completed", 3, [0, 1, 2])


@pytest.mark.parametrize("ending", ["completed", "terminated"])
async def test_a_recovery_that_wrote_stands_in_a_retry(project, ledger, ending):
    ledger.fault(refuse="busy", tool="get", where={"id": 0}, times=1)
    ledger.fault(refuse="busy", tool="create", where={"id": 10}, times=1)
    spare = create("spare", 11, catches=["main"], recover=True)
    ask = [{"id": "ask", "type": "approval", "message": "Go?"}] * (ending == "terminated")
    record = await project.run(
        flow(ledger, each("look", "get", **LENIENT), create("main", 10), spare, *ask), rows=ids(2)
    )
    if ask:
        await project.runs.client.get_workflow_handle(record.id).terminate()
    record = await project.retry(record.id, approved_by="test")
    assert (record.status, record.steps["look"].rows.succeeded, called(ledger, "create")) == ("completed", 2, [11])
    assert (record.steps["main"].status, record.steps["spare"].status) == ("failed", "completed")


async def test_identical_rows_are_separate_writes_and_each_is_made_once(project, ledger):
    ledger.fault(refuse="busy", tool="get", times=1)
    ledger.fault(refuse="busy", tool="create", times=1)
    chain = flow(
        ledger,
        each("look", "get", **LENIENT),
        each("add", "create", over="steps.look.rows | reverse | list", **LENIENT),
    )
    record = await project.retry((await project.run(chain, rows=[{"id": "7"}] * 4)).id)
    assert (record.output["succeeded"], called(ledger, "create")) == (4, [7] * 4)


async def test_a_new_row_does_not_repeat_the_request_of_a_row_whose_own_has_changed(project, ledger):
    ledger.fault(refuse="busy", tool="get", where={"id": 0}, times=1)
    add = each("add", "create", over="steps.look.rows") | {
        "arguments": {"id": "{{ row.id | int + steps.look.succeeded }}"}
    }
    record = await project.run(flow(ledger, each("look", "get", **LENIENT), add), rows=ids(3))
    assert ((await project.retry(record.id)).output["succeeded"], called(ledger, "create")) == (3, [3, 4])


@pytest.mark.parametrize("code", [-32000, -32001, -32603])
async def test_a_gateways_error_leaves_the_write_in_doubt_for_every_kind_of_resend(project, ledger, code):
    ledger.fault(rpc_error=code, tool="create", times=1)
    write = create("write", 1, once="k", timeout=1, retry={"tool_errors": True})
    first = await project.run(flow(ledger, write, create("spare", 1, catches=["write"], recover=True)))
    assert (first.error.code, (await project.retry(first.id)).error.code) == ("outcome_unknown", "outcome_unknown")
    assert ((await project.run(None)).waiting[0].kind, called(ledger, "create")) == ("outcome_unknown", [1])


def reset(temporal, run_id, *how):
    done = temporal.cli(
        "workflow", "reset", "--workflow-id", run_id, "--reason", "test", *(how or ("--type", "FirstWorkflowTask"))
    )
    assert done.returncode == 0, done.stderr


async def test_a_reset_takes_over_a_sub_flow_that_waits_for_a_person(project, ledger, temporal):
    ask = {"id": "ask", "type": "approval", "message": "Go?"}
    project.write(flow(ledger, create("first", 1), ask, create("second", 2)), "inner")
    record = await project.run(flow(ledger, sub_flow("sub", "inner"), create("after", 3)))
    await asyncio.to_thread(reset, temporal, record.id)
    assert (await asyncio.wait_for(project.wait(record.id), 40)).waiting[0].kind == "approval"
    assert ((await project.decide(record.id, "approve")).status, called(ledger, "create")) == ("completed", [1, 2, 3])


async def test_a_fallback_whose_doubt_is_skipped_has_handled_the_failure(project, ledger):
    ledger.fault(refuse="busy", tool="create", where={"id": 10})
    ledger.fault(rpc_error=-32001, tool="create", where={"id": 11})
    spares = [create(f"spare{number}", number, catches=["main"], recover=True) for number in (11, 12)]
    record = await project.run(flow(ledger, create("main", 10), *spares))
    assert record.error.code == "outcome_unknown"
    record = await project.retry(record.id, unknown="skip")
    assert (record.status, record.steps["spare11"].status, called(ledger, "create")) == ("completed", "skipped", [11])


@pytest.mark.parametrize("from_input", [True, False])
async def test_a_reset_repeats_no_write(project, ledger, temporal, from_input):
    project.write(flow(ledger, create("write", "{{ input.id }}")), "inner")
    project.write(flow(ledger, create("one", 100), each("add", "create"), sub_flow("sub", "inner", input={"id": 101})))
    record = await (project.run(None, {"rows": ids(20)}) if from_input else project.run(None, rows=ids(20)))
    project.write(flow(ledger, create("edited", 100)))
    await asyncio.to_thread(reset, temporal, record.id)
    assert (await project.wait(record.id)).output == record.output
    assert (called(ledger, "create"), len(await project.audit(record.id))) == ([*range(20), 100, 101], 22)


async def test_the_reset_of_an_execution_that_a_retry_has_replaced_sends_nothing(project, ledger, temporal):
    ledger.fault(refuse="busy", where={"id": 2}, times=1)
    record = await project.run(flow(ledger, each("add", "create", concurrency=1)), rows=ids(5))
    first = (await project.runs.client.get_workflow_handle(record.id).describe()).run_id
    await project.retry(record.id)
    await asyncio.to_thread(reset, temporal, record.id, "--run-id", first, "--type", "FirstWorkflowTask")
    assert (await project.wait(record.id)).error.code == "blocked"
    assert ((await project.retry(record.id)).output["succeeded"], called(ledger, "create")) == (5, list(range(5)))


async def test_a_retry_at_once_after_terminate_fences_out_the_table_that_is_still_running(project, ledger):
    add = each("add", "slow_create", **LENIENT) | {"arguments": {"id": "{{ row.id }}", "seconds": 0.01}}
    handle = await project.start(flow(ledger, add), rows=ids(700))
    await until(lambda: len(ledger.calls()) > 50)
    await project.runs.client.get_workflow_handle(handle.id).terminate()
    rows = (await project.retry(handle.id)).output["rows"]
    made = called(ledger, "slow_create")
    assert len(made) == len(set(made)) > 680
    assert all(int(row["id"]) in made or row["_error_code"] == "outcome_unknown" for row in rows)


@pytest.mark.parametrize(
    "answer",
    [
        "Database error: no such table: t",
        "Error: nope",
        '{"object": "error", "status": 404, "code": "x", "message": "gone"}',
        '{"ok": false, "error": "channel_not_found"}',
    ],
)
async def test_an_unflagged_error_is_a_doubt_for_a_write_and_an_answer_for_a_read(project, ledger, answer):
    ledger.fault(refuse=answer, flagged=False)
    record = await project.run(flow(ledger, call("read", "get", id=1), create("write", 1, once="k")))
    assert (record.steps["read"].status, record.error.code) == ("completed", "outcome_unknown")
    assert "`fail_when`" in record.error.message and "reads as an error" in record.steps["read"].notes[0]


@pytest.mark.parametrize(
    "answer",
    [
        "No error: all fine",
        "Logged error: disk full",
        '{"error": null, "id": 1}',
        '{"type": "error", "id": 7, "title": "x"}',
        "0 errors",
    ],
)
async def test_an_answer_that_only_mentions_an_error_is_a_success(project, ledger, answer):
    ledger.fault(refuse=answer, flagged=False)
    assert (await project.run(flow(ledger, create("write", 1)))).status == "completed"


@pytest.mark.parametrize("where", ["step", "connection"])
async def test_fail_when_ends_the_guessing_and_a_reload_judges_the_stored_answer(project, ledger, where):
    def chain(rule):
        fields = {"fail_when": rule}
        return flow(
            ledger,
            each("add", "create", **LENIENT, **(fields if where == "step" else {})),
            connection=fields if where == "connection" else None,
        )

    ledger.fault(refuse="Database error: locked", flagged=False, where={"id": 1}, times=1)
    record = await project.run(chain(None), rows=ids(3))
    assert record.steps["add"].rows.errors == {"outcome_unknown": 1}
    assert (await project.retry(record.id)).steps["add"].rows.errors == {"outcome_unknown": 1}
    project.write(chain("text.startswith('Database error')"))
    assert ((await project.retry(record.id, reload=True)).output["succeeded"], called(ledger, "create")) == (
        3,
        [0, 1, 2],
    )
    ledger.fault(refuse="Database error: locked", flagged=False)
    assert (await project.run(None, rows=ids(1))).steps["add"].rows.errors == {"tool_error": 1}
    assert (await project.run(chain(False), rows=ids(1))).output["succeeded"] == 1


async def test_without_trust_in_hints_only_the_owners_lists_count(project, ledger):
    ledger.fault(status=503, ran=True, tool="put", times=1)
    untrusted = {"trust_hints": False, "read_only": ["echo"]}
    steps = call("listed", "echo", text="x"), call("hinted", "get", id=1), call("repeatable", "put", id=1)
    record = await project.run(flow(ledger, *steps, writes="ask", connection=untrusted))
    assert record.waiting[0].step == "hinted"
    await project.decide(record.id, "approve")
    assert ((await project.decide(record.id, "approve")).error.code, called(ledger, "put")) == ("outcome_unknown", [1])


async def test_confirm_finds_the_writes_that_landed_and_resends_the_others(project, ledger):
    ledger.fault(status=504, ran=True, tool="create", where={"id": 1}, times=1)
    ledger.fault(status=504, tool="create", where={"id": 2}, times=1)
    ledger.fault(refuse="Error: locked", flagged=False, tool="create", where={"id": 3}, times=1)
    record = await project.run(
        flow(ledger, each("add", "create", confirm=CONFIRM, timeout=1, once="{{ row.id }}")), rows=ids(5)
    )
    assert (record.output["succeeded"], called(ledger, "create")) == (5, list(range(5)))
    assert [line["confirmed"] for line in await project.audit(record.id)] == [False, True, False, False, False]
    lost = next(each["time"] for each in ledger.events("refused") if each["arguments"] == {"id": 2})
    assert next(each["time"] for each in ledger.calls("create") if each["arguments"] == {"id": 2}) > lost + 1
    assert (await project.run(None, rows=ids(5))).output["remembered"] == 5


async def test_the_doubt_stands_if_confirm_gets_no_answer_and_a_retry_looks_again(project, ledger):
    ledger.fault(status=504, ran=True, tool="create", times=1)
    ledger.fault(status=503, tool="was_created", times=3)
    record = await project.run(flow(ledger, create("write", 1, confirm=CONFIRM | {"arguments": {"id": 1}})))
    assert (record.error.code, "`confirm` gave no answer" in record.error.message) == ("outcome_unknown", True)
    assert ((await project.retry(record.id)).status, called(ledger, "create")) == ("completed", [1])


async def test_a_write_that_never_lands_fails_as_not_made(project, ledger):
    ledger.fault(status=504, tool="create")
    write = create("write", 1, confirm=CONFIRM | {"arguments": {"id": 1}}, timeout=0.5, retry={"attempts": 2})
    record = await project.run(flow(ledger, write))
    assert (record.error.code, len(ledger.events("refused"))) == ("connection", 2)


@pytest.mark.parametrize("found", ["text | length > 2", "'yes' in text"])
@pytest.mark.parametrize(("said", "rule"), [("Database error: no such table", None), ("Oops", "text == 'Oops'")])
async def test_an_unflagged_error_is_no_answer_to_confirm(project, ledger, found, said, rule):
    ledger.fault(status=504, ran=True, tool="create", times=1)
    ledger.fault(refuse=said, flagged=False, tool="was_created")
    write = create("write", 1, confirm=CONFIRM | {"arguments": {"id": 1}, "found": found}, timeout=0.2)
    record = await project.run(flow(ledger, write, connection={"fail_when": rule}))
    assert (record.error.code, said in record.error.message) == ("outcome_unknown", True)
    assert called(ledger, "create") == [1]


async def test_confirm_may_not_write(project, ledger):
    record = await project.run(flow(ledger, each("add", "create", confirm=CONFIRM | {"tool": "put"})), rows=ids(2))
    assert (record.error.code, ledger.calls()) == ("blocked", [])


async def test_a_failure_inside_a_sub_flow_is_redone_without_its_writes(project, ledger):
    ledger.fault(refuse="busy", where={"id": 3}, times=1)
    project.write(flow(ledger, each("add", "create", **LENIENT)), "inner")
    record = await project.run(flow(None, sub_flow("sub", "inner", rows="{{ rows }}"), value("end")), rows=ids(5))
    assert record.steps["sub"].rows.failed == 1
    assert ((await project.retry(record.id)).steps["sub"].rows, called(ledger, "create")) == (None, list(range(5)))
