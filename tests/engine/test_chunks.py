"""`keep` and `rows_per_call`, judged by the server's ledger."""

import pytest

from chainstay.errors import ChainstayError
from tests.support.flows import CONFIRM, call, each, flow, ids
from tests.support.project import until

IDS = "{{ chunk | map(attribute='id') | map('int') | list }}"


def bulk(size=10, answer=None, **fields):
    step = call("save", "create_many", ids=IDS, **({"answer": answer} if answer else {}))
    return step | {"for_each": "{{ rows }}", "rows_per_call": size, "select": "made", **fields}


def chunks(ledger):
    return sorted(each["arguments"]["ids"] for each in ledger.calls("create_many"))


def written(ledger):
    return sorted(number for chunk in chunks(ledger) for number in chunk)


async def test_rows_that_do_not_match_keep_leave_the_table_but_failed_ones_stay(project, ledger):
    rows = [*ids(6), {"id": "7", "_success": False}]
    record = await project.run(flow(ledger, each("get", "get", keep="row.id | int is even")), rows=rows)
    assert [row["id"] for row in record.output["rows"]] == ["0", "2", "4", "7"]
    counts = record.steps["get"].rows
    assert (counts.succeeded, counts.skipped, counts.dropped, len(ledger.calls())) == (3, 4, 3, 3)


async def test_a_set_step_with_only_keep_is_a_filter(project):
    step = {"id": "few", "type": "set", "for_each": "{{ rows }}", "keep": "row.id > 997"}
    record = await project.run(flow(None, step), rows=ids(1000))
    assert record.output["rows"] == [{"id": "998", "_success": True}, {"id": "999", "_success": True}]


async def test_chunks_are_full_across_pages_and_each_row_gets_its_own_item(project, ledger):
    record = await project.run(flow(ledger, bulk(300, where="row.id != '5'")), rows=ids(1001))
    wanted = [number for number in range(1001) if number != 5]
    assert chunks(ledger) == [wanted[start : start + 300] for start in range(0, 1000, 300)]
    assert [row.get("record") for row in record.output["rows"]] == [f"r{n}" if n != 5 else None for n in range(1001)]
    lines = await project.audit(record.id)
    assert [(line["row"], line["chunk"]["rows"]) for line in (lines[0], lines[-1])] == [(1, 300), (1001, 100)]


@pytest.mark.parametrize(
    ("answer", "select", "cells"),
    [
        ({"inserted": 2}, None, [2, 2]),
        ({"result": [{"inserted": 1}, {"inserted": 0}]}, None, [1, 0]),
        ({"a": [{"b": [{"inserted": 4}, {"inserted": 5}]}]}, "a.0.b", [4, 5]),
        ({"inserted": [1, 2, 3]}, None, [[1, 2, 3]] * 2),
    ],
)
async def test_only_a_list_as_long_as_the_chunk_is_dealt_out(project, ledger, answer, select, cells):
    record = await project.run(flow(ledger, bulk(answer=answer, select=select)), rows=ids(2))
    assert [row["inserted"] for row in record.output["rows"]] == cells


@pytest.mark.parametrize(
    ("rule", "code"), [({}, "outcome_unknown"), ({"fail_when": "result.made.error is defined"}, "tool_error")]
)
async def test_an_item_that_is_an_error_marks_its_row_alone(project, ledger, rule, code):
    answer = {"made": [{"record": "a"}, {"error": "duplicate"}, {"record": "c"}]}
    record = await project.run(flow(ledger, bulk(answer=answer, continue_on_error=True, **rule)), rows=ids(3))
    assert [row.get("_error_code") for row in record.output["rows"]] == [None, code, None]


async def test_a_bad_row_is_left_out_of_its_chunk(project, ledger):
    step = bulk(continue_on_error=True, arguments={"ids": IDS.replace("int", "abs")})
    rows = [{"id": 0}, {"id": "x"}, {"id": 2}]
    record = await project.run(flow(ledger, step), rows=rows)
    assert (chunks(ledger), [row["_success"] for row in record.output["rows"]]) == ([[0, 2]], [True, False, True])


async def test_a_retry_regroups_only_the_rows_that_were_not_written(project, ledger):
    ledger.fault(refuse="no", where={"ids": [4, 5, 6, 7]})
    ledger.fault(status=504, ran=True, where={"ids": [12, 13, 14, 15]})
    ledger.fault(status=429, where={"ids": [8, 9, 10, 11]}, times=1)
    record = await project.run(flow(ledger, bulk(4, continue_on_error=True, fail_when=False)), rows=ids(22))
    assert record.steps["save"].rows.errors == {"tool_error": 4, "outcome_unknown": 4}
    ledger.clear_faults()
    project.write(flow(ledger, bulk(3, continue_on_error=True)))
    record = await project.retry(record.id, reload=True)
    assert written(ledger) == list(range(22))
    assert [row.get("record") for row in record.output["rows"]] == [
        None if 12 <= n <= 15 else f"r{n}" for n in range(22)
    ]


async def test_a_tools_error_may_have_come_after_some_rows_were_written(project, ledger):
    ledger.fault(error="3 were created, and then it broke", times=1)
    record = await project.run(flow(ledger, bulk(5)), rows=ids(5))
    assert record.error.code == (await project.retry(record.id)).error.code == "outcome_unknown"
    assert chunks(ledger) == [[0, 1, 2, 3, 4]]


async def test_an_error_in_a_list_of_another_length_puts_the_chunk_in_doubt(project, ledger):
    answer = {"made": [{"record": "a"}, {"error": "duplicate"}]}
    record = await project.run(flow(ledger, bulk(answer=answer, continue_on_error=True)), rows=ids(3))
    assert record.steps["save"].rows.errors == {"outcome_unknown": 3}


async def test_a_select_that_is_put_right_deals_the_stored_answer_out(project, ledger):
    record = await project.run(flow(ledger, bulk(select="mad")), rows=ids(3))
    project.write(flow(ledger, bulk()))
    record = await project.retry(record.id, reload=True)
    assert ([row["record"] for row in record.output["rows"]], chunks(ledger)) == (["r0", "r1", "r2"], [[0, 1, 2]])


async def test_once_works_row_by_row(project, ledger):
    step = bulk(4, once="{{ row.id }}")
    await project.run(flow(ledger, step), rows=[{"id": each} for each in "1131"])
    record = await project.run(None, rows=ids(7))
    assert chunks(ledger) == [[0, 2, 4, 5], [1, 3], [6]]
    assert [row["record"] for row in record.output["rows"]] == [f"r{n}" for n in range(7)]
    assert record.output["remembered"] == 2


async def test_a_person_approves_rows_and_a_guardrail_sees_the_whole_chunk(project, ledger):
    rule = {"tool": "create_many", "when": "arguments.ids | length > 2", "action": "ask"}
    record = await project.run(
        flow(ledger, bulk(3, continue_on_error=True), connection={"guardrails": [rule]}), rows=ids(5)
    )
    assert (record.waiting[0].rows, chunks(ledger)) == ([(1, 3)], [[3, 4]])
    await project.decide(record.id, "deny", only=[(2, 2)])
    record = await project.decide(record.id, "approve")
    assert (record.output["failed"], chunks(ledger)) == (1, [[0, 2], [3, 4]])


async def test_after_a_crash_just_the_chunk_in_flight_is_in_doubt_and_confirm_settles_it(idle_project, ledger):
    project, worker = idle_project, idle_project.spawn_worker()
    ledger.fault(hold=True, where={"ids": [5, 6, 7, 8, 9]})
    ledger.fault(hold=True, where={"ids": [105, 106, 107, 108, 109]})
    asks = await project.start(flow(ledger, bulk(5, concurrency=1)), rows=ids(15), name="asks")
    looks = await project.start(flow(ledger, bulk(5, concurrency=1, confirm=CONFIRM)), rows=ids(115)[100:])
    await until(lambda: len(chunks(ledger)) == 4)
    worker.kill()
    worker.wait()
    ledger.clear_faults()
    project.spawn_worker()
    assert (await project.wait(asks.id)).waiting[0].rows == [(6, 10)]
    assert (await project.wait(looks.id)).output["succeeded"] == 15
    assert written(ledger) == [*range(15), *range(100, 115)]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"arguments": {"ids": "{{ [row.id] }}"}}, "sees their list as `chunk`"),
        ({"first_only": True}, "cannot be used with `first_only`"),
        ({"rows_per_call": None}, "step with `rows_per_call`"),
    ],
)
async def test_a_misuse_is_refused_when_the_flow_is_read(project, ledger, fields, said):
    with pytest.raises(ChainstayError, match=said):
        await project.start(flow(ledger, bulk() | fields), rows=ids(1))
