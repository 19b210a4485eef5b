"""Steps written in place, and the sub-flows of a table's rows, judged by the server's ledger."""

from collections import Counter

import pytest

from chainstay.errors import ChainstayError
from tests.support.flows import CONFIRM, call, called, create, each, flow, ids, loop, sub_flow, value
from tests.support.history import activities
from tests.support.project import until

GET = call("get", "get", id="{{ row.id }}")
SAVE = create("save", "{{ steps.get.result.id }}")


def twice(ledger):
    return [number for number, count in Counter(called(ledger, "create")).items() if count > 1]


async def test_steps_see_their_row_each_other_and_the_flow_around_them(project, ledger):
    save = call("save", "create", id="{{ row.id }}", note="{{ steps.get.result.name }} {{ steps.top.x ~ input.y }}")
    steps = [
        value("top", x="a"),
        loop(GET, save, output={"said": "{{ steps.save.result.note }}", "in": "{{ run.id }}"}),
    ]
    record = await project.run(flow(ledger, *steps), {"y": "b"}, rows=ids(600))
    assert record.output["rows"] == [
        {"id": str(n), "said": f"item {n} ab", "in": record.id, "_success": True} for n in range(600)
    ]
    order = [(each["tool"], each["arguments"]["id"]) for each in ledger.calls()]
    assert len(order) == 1200
    assert all(order.index(("get", n)) < order.index(("create", n)) for n in range(0, 600, 7))
    lines = await project.audit(record.id)
    assert [(line["step"], line["row"]) for line in lines[:4]] == [("get", 1), ("save", 1), ("get", 2), ("save", 2)]
    assert [each.summary for each in await activities(project.runs.client, record.id) if "each" in each.summary] == [
        "each: steps get, save, for each row"
    ]


async def test_with_no_table_they_are_a_sub_flow_that_sees_the_outer_steps(project, ledger):
    group = {"id": "group", "type": "flow", "steps": [create("save", "{{ steps.top.x + input.n }}"), loop(GET)]}
    record = await project.run(flow(ledger, value("top", x=4), group), {"n": 3}, rows=ids(2))
    assert (record.output["result"]["succeeded"], called(ledger, "create")) == (2, [7])


async def test_loops_nest_and_their_failed_rows_count_above(project, ledger):
    ledger.fault(refuse="no", where={"id": 21})
    inner = loop(create("save", "{{ steps.order.tens + row }}"), name="line", over="row.lines", continue_on_error=True)
    outer = loop(value("order", tens="{{ row.id * 10 }}"), inner, output={"saved": "{{ steps.line.succeeded }}"})
    record = await project.run(flow(ledger, outer), rows=[{"id": n, "lines": [0, 1, 2][:n]} for n in range(4)])
    assert [row["saved"] for row in record.output["rows"]] == [0, 1, 1, 3]
    assert (record.steps["each"].rows.failed_inside, record.output["failed"]) == (1, 1)
    ledger.clear_faults()
    record = await project.retry(record.id)
    assert (record.output["failed"], called(ledger, "create")) == (0, [10, 20, 21, 30, 31, 32])


async def test_conditions_routes_rounds_and_fallbacks_work_for_each_row(project, ledger):
    ledger.fault(refuse="no", where={"id": 1}, tool="create")
    pages = call("pages", "list_items", cursor="{{ previous.next_cursor if previous else none }}")
    steps = [
        GET | {"route": "{{ 'odd' if result.id is odd else 'even' }}"},
        SAVE | {"after": {"get": "odd"}},
        create("instead", "{{ row.id + 100 }}", catches="save", recover=True),
        pages | {"needs": [], "when": "row.id == 2", "repeat": {"until": "not result.next_cursor", "collect": "items"}},
    ]
    output = {
        "saved": "{{ steps.save and steps.save.result.id }}",
        "items": "{{ steps.pages and steps.pages.rows | length }}",
    }
    record = await project.run(flow(ledger, loop(*steps, output=output)), rows=ids(4))
    found = [(row.get("saved"), row.get("items")) for row in record.output["rows"]]
    assert found == [(None, None), (101, None), (None, 9), (3, None)]


async def test_one_wait_covers_the_rows_and_holds_up_no_other(project, ledger):
    ask = {"id": "ask", "type": "approval", "message": "Row {{ row.id }}?", "when": "row.id < 3"}
    record = await project.run(flow(ledger, loop(GET, ask, SAVE, concurrency=1, continue_on_error=True)), rows=ids(20))
    (wait,) = record.waiting
    assert (wait.step, wait.rows, called(ledger, "create")) == ("each", [(1, 3)], list(range(3, 20)))
    record = await project.decide(record.id, "approve", only=[(2, 2)])
    assert (record.waiting[0].rows, called(ledger, "create")[:2]) == ([(1, 1), (3, 3)], [1, 3])
    record = await project.decide(record.id, "deny")
    assert [row.get("_error_code") for row in record.output["rows"][:4]] == ["denied", None, "denied", None]
    assert (called(ledger, "get"), twice(ledger)) == (list(range(20)), [])


async def test_a_row_that_sleeps_backs_off_or_listens_holds_up_no_other(project, ledger):
    ledger.fault(status=503, where={"id": 1})
    steps = [
        {"id": "nap", "type": "wait", "duration": "{{ {'0': '1d', '3': '100ms'}.get(row.id, 0) }}"},
        {"id": "paid", "type": "wait_for", "event": "paid-{{ row.id }}", "when": "row.id == 2"},
        GET | {"retry": {"initial_interval": "1h", "max_interval": "1h"}},
        create("save", "{{ row.id }}"),
    ]
    handle = await project.start(flow(ledger, loop(*steps, concurrency=1)), rows=ids(10))
    await until(lambda: called(ledger, "create") == list(range(3, 10)))
    await project.runs.client.get_workflow_handle(handle.id).signal("event", {"event": "paid-2"})
    await until(lambda: called(ledger, "create") == list(range(2, 10)))
    await project.runs.client.get_workflow_handle(handle.id).cancel()
    assert (await project.wait(handle.id)).status == "cancelled"


async def test_a_row_that_polls_does_not_hide_anothers_wait(project, ledger):
    poll = GET | {"when": "row.id == 0", "repeat": {"until": False, "every": "200ms", "max": 10_000}}
    ask = {"id": "ask", "type": "approval", "message": "Go on?"}
    handle = await project.start(flow(ledger, loop(poll, ask, create("save", "{{ row.id }}"))), rows=ids(2))

    async def shown():
        return (await handle.view()).record.waiting

    await until(shown)
    await project.runs.client.get_workflow_handle(handle.id).signal("decide", {"action": "approve"})
    await until(lambda: called(ledger, "create") == [1])
    await project.runs.client.get_workflow_handle(handle.id).cancel()


async def test_a_retry_goes_on_in_the_middle_of_a_row_wherever_that_has_moved(project, ledger, tmp_path):
    ledger.fault(refuse="no", where={"id": 102})
    steps = [loop(GET, SAVE, create("tell", "{{ row.id + 100 }}"), over="steps.list.rows", continue_on_error=True)]
    record = await project.run(flow(ledger, value("list", rows=ids(4)), *steps))
    assert "flow.json:" in record.output["rows"][2]["_error"]
    assert "step each/tell" in record.output["rows"][2]["_error"]
    for attempt in (ids(5)[::-1], ids(6)):
        project.write(flow(ledger, value("list", rows=attempt), *steps))
        record = await project.retry(record.id, reload=True)
        ledger.clear_faults()
    assert (record.output["failed"], called(ledger, "get")) == (0, list(range(6)))
    assert called(ledger, "create") == [*range(6), *range(100, 106)]


async def test_a_step_that_has_written_cannot_be_renamed_or_moved_into_a_loop(project, ledger):
    stop = {"id": "stop", "type": "fail", "message": "no"}
    record = await project.run(flow(ledger, loop(GET, SAVE, stop)), rows=ids(1))
    for steps in ([loop(GET, SAVE | {"id": "store"})], [loop(GET, SAVE, name="other")], [each("save", "create")]):
        project.write(flow(ledger, *steps))
        with pytest.raises(ChainstayError, match="has written"):
            await project.retry(record.id, reload=True)
    project.write(flow(ledger, loop(GET, SAVE)))
    assert ((await project.retry(record.id, reload=True)).status, called(ledger, "create")) == ("completed", [0])


async def test_a_reload_reads_the_files_inside_a_loop_again(project, ledger):
    steps = [{"id": "read", "type": "read_table", "path": "a.csv"}, each("save", "create", over="steps.read.rows")]
    (project.directory / "a.csv").write_text("id\n1\n")
    record = await project.run(flow(ledger, loop(*steps), {"id": "stop", "type": "fail", "message": "no"}), rows=ids(1))
    (project.directory / "a.csv").write_text("id\n1\n2\n")
    await project.retry(record.id, reload=True)
    assert called(ledger, "create") == [1, 2]


async def test_a_fallback_that_wrote_stands_on_a_retry(project, ledger):
    ledger.fault(refuse="no", where={"id": 0})
    ledger.fault(refuse="no", where={"id": 200})
    steps = [create("save", 0), create("instead", 100, catches="save", recover=True), create("last", 200)]
    record = await project.run(flow(ledger, loop(*steps)), rows=ids(1))
    ledger.clear_faults()
    assert ((await project.retry(record.id)).status, called(ledger, "create")) == ("completed", [100, 200])


async def test_once_on_the_loop_carries_a_row_on_in_the_next_run(project, ledger):
    ledger.fault(refuse="no", where={"id": 101})
    steps = [GET, SAVE, each("lines", "create", over="[{'id': row.id + 50}]"), create("tell", "{{ row.id + 100 }}")]
    written = flow(ledger, loop(*steps, once="{{ row.id }}", continue_on_error=True))
    assert (await project.run(written, rows=[*ids(3), {"id": "2"}])).output["failed"] == 1
    ledger.clear_faults()
    record = await project.run(None, rows=ids(4)[::-1])
    assert (record.output["succeeded"], record.output["remembered"]) == (4, 2)
    assert called(ledger, "create") == [*range(4), *range(50, 54), *range(100, 104)]
    assert {line["step"] for line in await project.audit(record.id)} == {"each", "get", "save", "lines", "tell"}


async def test_once_inside_a_loop_goes_by_the_steps_path(project, ledger):
    await project.run(flow(ledger, loop(create("save", "{{ row.id }}", once="{{ row.id }}"))), rows=ids(2) * 2)
    await project.run(None, rows=ids(3))
    assert called(ledger, "create") == [0, 1, 2]
    assert "each/save" in project.cli("once", "list").stdout


async def test_a_rows_failure_stops_its_other_branch_and_says_what_is_in_doubt(project, ledger):
    slow = call("slow", "slow_create", id=1, seconds=30) | {"needs": []}
    stop = {"id": "stop", "type": "fail", "message": "no", "needs": [], "delay_before": "500ms"}
    record = await project.run(flow(ledger, loop(slow, stop), create("instead", 2, catches="each")), rows=ids(1))
    assert (record.error.code, called(ledger, "create")) == ("outcome_unknown", [])
    assert (await project.retry(record.id)).error.code == "outcome_unknown"
    assert len(ledger.calls("slow_create")) == 1


async def test_timeout_bounds_a_row_even_while_it_waits(project, ledger):
    ask = {"id": "ask", "type": "approval", "message": "Go on?", "when": "row.id == 0"}
    handle = await project.start(flow(ledger, loop(ask, timeout=1, continue_on_error=True)), rows=ids(2))
    await project.runs.client.get_workflow_handle(handle.id).result()
    assert [row.get("_error_code") for row in (await project.wait(handle.id)).output["rows"]] == ["timeout", None]


async def test_a_dry_run_shows_the_writes_inside_and_sends_none(project, ledger):
    after = create("tell", "{{ steps.save.result.id }}")
    record = await project.run(flow(ledger, loop(GET, SAVE, after)), rows=ids(3), dry_run=True)
    preview = record.steps["each"].preview
    assert (record.status, preview.withheld, called(ledger, "create")) == ("completed", 3, [])


async def test_a_crash_leaves_only_the_rows_in_flight_in_doubt_and_confirm_settles_them(idle_project, ledger):
    project, worker = idle_project, idle_project.spawn_worker()
    ledger.fault(hold=True, tool="create", where={"id": 2})
    ledger.fault(hold=True, tool="create", where={"id": 12})
    project.write(flow(ledger, call("get", "get", id="{{ input.id }}"), SAVE, call("last", "echo", text="x")), "named")
    named = sub_flow("each", "named", for_each="{{ rows }}", input="{{ row }}")
    asks = await project.start(flow(ledger, named), rows=ids(5), name="asks")
    looks = await project.start(flow(ledger, loop(GET, SAVE | {"confirm": CONFIRM}, concurrency=1)), rows=ids(15)[10:])

    async def others_are_recorded():
        lines = await project.audit(asks.id)
        return sum(line["step"] == "last" for line in lines) == 4 and 12 in called(ledger, "create")

    await until(others_are_recorded)
    worker.kill()
    worker.wait()
    ledger.clear_faults()
    project.spawn_worker()
    assert (await project.wait(looks.id)).output["succeeded"] == 5
    assert (await project.wait(asks.id)).waiting[0].rows == [(3, 3)]
    assert (await project.decide(asks.id, "skip")).status == "completed"
    assert called(ledger, "create") == [*range(5), *range(10, 15)]


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (loop(GET, flow="other"), "either `flow`"),
        (loop(GET, input={"a": 1}), "`input` has no effect with `steps`"),
        (loop(GET | {"id": "top"}), "a step around it has the id 'top'"),
        (loop(SAVE), r"steps\[1\].steps\[0\].arguments.id: there is no step 'get'"),
        (loop(GET, output="{{ steps.get.reslt }}"), "has no 'reslt'"),
        (loop(value("x", y="{{ steps.later }}")), "'later' has not ended"),
        (loop(GET | {"connection": "acne"}), r"steps\[1\].steps\[0\].connection: There is no connection"),
        (loop(GET | {"tol": 1}), "there is no field 'tol'"),
        ({"id": "group", "type": "flow", "steps": [GET]}, "nothing named 'row'"),
    ],
)
async def test_a_mistake_inside_is_refused_at_its_place(project, ledger, step, said):
    with pytest.raises(ChainstayError, match=said):
        await project.start(flow(ledger, value("top", x=1), step, value("later", x=1)), rows=ids(1))


async def test_steps_nest_to_the_limit_and_no_further(project, ledger):
    step = create("save", 1)
    for depth in range(16):
        step = loop(step, name=f"level{depth}", over="[1]")
    assert ((await project.run(flow(ledger, step))).status, called(ledger, "create")) == ("completed", [1])
    with pytest.raises(ChainstayError, match="limit of 16"):
        await project.start(flow(ledger, loop(step, over="[1]")), rows=[])
