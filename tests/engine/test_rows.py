"""`for_each`: what happens to each row."""

import pytest

from tests.support.flows import call, called, each, flow, ids, value
from tests.support.project import until
from tests.support.servers import free_port


@pytest.mark.parametrize("count", [0, 1, 101, 1200])
async def test_every_row_comes_out_once_in_order_within_the_concurrency(project, ledger, count):
    step = each("look", "slow", into="got", select="id") | {"arguments": {"id": "{{ row.id }}", "seconds": 0.002}}
    record = await project.run(flow(ledger, step), rows=ids(count))
    assert record.output == {
        "rows": [{"id": str(n), "got": n, "_success": True} for n in range(count)],
        "succeeded": count,
        "failed": 0,
        "skipped": 0,
    }
    assert len(ledger.calls()) == count
    assert max((call["in_flight"] for call in ledger.calls()), default=0) <= 8


async def test_arguments_arrive_converted_and_otherwise_exactly(project, ledger):
    arguments = {name: f"{{{{ row.{name} }}}}" for name in ("tags", "n", "zip", "q", "note")}
    rows = [
        {"tags": ["a", "b"], "N ": "5", "zip": "00501", "q": {"a": {"b": 1}}, "note": "", "other": "x"},
        {"N ": None, "zip": "1"},
    ]
    await project.run(
        flow(ledger, call("look", "inspect", **arguments) | {"for_each": "{{ rows }}", "concurrency": 1}), rows=rows
    )
    assert [call["arguments"] for call in ledger.calls()] == [
        {"tags": ["a", "b"], "n": 5, "zip": "00501", "q": {"a": {"b": 1}}, "note": ""},
        {"zip": "1"},
    ]


async def test_a_bad_cell_far_down_is_found_before_the_first_write(project, ledger):
    record = await project.run(flow(ledger, each("add", "create")), rows=[*ids(899), {"id": "abc"}, {"id": None}])
    assert (record.error.code, ledger.calls()) == ("invalid_arguments", [])
    assert all(part in record.error.message for part in ("2 of 901", "row 900", "abc", "row 901"))


async def test_a_renamed_argument_is_named_with_its_file_and_step(project, ledger):
    assert (await project.run(flow(ledger, each("look", "get")), rows=ids(1))).status == "completed"
    ledger.fault(rename={"id": "key"}, tool="get")
    record = await project.run(None, rows=ids(100))
    assert all(part in record.error.message for part in ("flow.json", "step look", "id", "key"))
    assert len(ledger.calls()) == 1


async def test_failed_rows_keep_their_cells_and_never_reach_a_later_write(project, ledger):
    ledger.fault(status=503, tool="get", where={"id": 3}, times=1)
    ledger.fault(error="no such", tool="get", where={"id": 5})
    chain = flow(ledger, each("look", "get", continue_on_error=True), each("add", "create", over="steps.look.rows"))
    record = await project.run(chain, rows=[*ids(10), {"id": "abc"}])
    assert called(ledger, "get") == list(range(10))
    assert called(ledger, "create") == [n for n in range(10) if n != 5]
    assert record.output["rows"][5] == {
        "id": "5",
        "_success": False,
        "_error": "get failed: no such",
        "_error_code": "tool_error",
        "_error_step": "look",
    }
    assert record.steps["look"].rows.errors == {"tool_error": 1, "invalid_arguments": 1}
    assert (record.output["succeeded"], record.output["skipped"]) == (9, 2)
    audited = {line["row"]: line["outcome"] for line in await project.audit(record.id) if line["step"] == "look"}
    assert (len(audited), audited[6], audited[11]) == (11, "tool_error", "invalid_arguments")


async def test_the_first_failure_stops_new_rows_and_retry_does_only_the_rest(project, ledger):
    ledger.fault(error="busy", tool="create", where={"id": 4}, times=1)
    record = await project.run(flow(ledger, each("add", "create", concurrency=1)), rows=ids(10))
    assert (record.error.code, called(ledger, "create")) == ("tool_error", [0, 1, 2, 3, 4])
    assert [row["_success"] for row in await project.rows_so_far(record.id)] == [True] * 4 + [False] + [None] * 5
    record = await project.retry(record.id)
    assert (record.output["succeeded"], called(ledger, "create")) == (10, [0, 1, 2, 3, 4, 4, 5, 6, 7, 8, 9])


async def test_a_slow_or_backing_off_row_holds_up_no_other(project, ledger):
    ledger.fault(hold=True, tool="get", where={"id": 0})
    ledger.fault(status=503, retry_after=2, tool="get", where={"id": 1}, times=1)
    handle = await project.start(flow(ledger, each("look", "get", concurrency=2)), rows=ids(600))
    await until(lambda: len(ledger.calls()) == 600)
    ledger.clear_faults()
    assert (await project.wait(handle.id)).output["succeeded"] == 600
    assert [call["arguments"]["id"] for call in ledger.calls()].index(1) > 10


async def test_a_dead_server_fails_the_step_instead_of_every_row(project):
    chain = flow(None, each("look", "get", continue_on_error=True))
    chain["connections"] = {"acme": {"url": f"http://127.0.0.1:{free_port()}/mcp"}}
    record = await project.run(chain, rows=ids(5000))
    assert (record.status, record.error.code) == ("failed", "connection")
    assert "50 rows in a row" in record.error.message


async def test_where_keeps_rows_uncalled(project, ledger):
    record = await project.run(flow(ledger, each("add", "create", where="{{ row.id | int > 1 }}")), rows=ids(4))
    assert (len(record.output["rows"]), record.output["skipped"], called(ledger, "create")) == (4, 2, [2, 3])


@pytest.mark.parametrize(
    ("fields", "values", "rows"),
    [
        ({"overwrite": False}, {"a": 1, "b": "new", "c": 2}, [{"a": "1", "b": "old", "x_b": "new", "c": 2}] * 2),
        ({}, {"_success": False}, [{"a": "1", "b": "old", "c": None, "x__success": False}] * 2),
        ({"select": "v"}, {"v": [7]}, [{"a": "1", "b": "old", "c": None, "x": [7]}] * 2),
        ({"into": "c"}, {"v": 7}, [{"a": "1", "b": "old", "c": {"v": 7}}] * 2),
        ({"mode": "replace", "select": "v"}, {"v": [{"n": 1}, 2]}, [{"n": 1}, {"x": 2}] * 2),
        ({"mode": "append"}, {"n": 1}, [{"a": "1", "b": "old", "c": None}] * 2 + [{"n": 1}] * 2),
        ({"mode": "replace", "first_only": True}, {"n": 1}, [{"n": 1}]),
    ],
)
async def test_modes(project, fields, values, rows):
    step = value("x", **values) | {"for_each": "{{ rows }}", **fields}
    record = await project.run(flow(None, step), rows=[{"a": "1", "b": "old", "c": None}] * 2)
    assert record.output["rows"] == [{**row, "_success": True} for row in rows]


async def test_first_only_maps_one_call_onto_every_page(project, ledger):
    record = await project.run(flow(ledger, each("add", "create", first_only=True, into="made")), rows=ids(700))
    assert called(ledger, "create") == [0]
    assert [row["made"] for row in record.output["rows"]] == [{"id": 0}] * 700


async def test_a_nightly_flow_creates_nothing_new_when_run_again(project, ledger):
    pages = call("list", "list_items", cursor="{{ previous.next_cursor }}")
    pages["repeat"] = {"until": "{{ not result.next_cursor }}", "collect": "items"}
    nightly = flow(
        ledger, pages, each("add", "create", over="steps.list.rows + [{'id': 2}]", once="{{ row.id }}", into="made")
    )
    first, second = await project.run(nightly), await project.run(None)
    assert called(ledger, "create") == list(range(9))
    assert (first.output["remembered"], second.output["remembered"], second.output["succeeded"]) == (1, 10, 10)
    assert [row | {"_remembered": True} for row in first.output["rows"]] == second.output["rows"]
    assert second.output["rows"][-1]["made"] == {"id": 2}


async def test_once_holds_between_overlapping_runs_and_after_an_unknown_write(project, ledger):
    ledger.fault(status=503, ran=True, tool="create", where={"id": 3}, times=1)
    project.write(flow(ledger, each("add", "create", once="{{ row.id }}", continue_on_error=True, timeout=3)))
    handles = [await project.start(None, rows=ids(30)) for _ in range(2)]
    records = [await project.wait(handle.id) for handle in handles]
    assert called(ledger, "create") == list(range(30))
    assert [record.output["rows"][3]["_error_code"] for record in records] == ["outcome_unknown"] * 2


async def test_scripts_http_sub_flows_and_rounds_all_take_rows(project, ledger):
    project.write(
        flow(ledger, call("write", "create", id="{{ input.id }}"), output="{{ steps.write.result.id }}"), "child"
    )
    record = await project.run(
        flow(
            ledger,
            {
                "id": "odd",
                "type": "script",
                "with": {"all": "{{ rows }}"},
                "javascript": "return all.filter(r => r.id % 2)",
            },
            {"id": "twice", "type": "script", "for_each": "{{ steps.odd.result }}", "javascript": "return row.id * 2"},
            {"id": "sub", "type": "flow", "flow": "child", "for_each": "{{ steps.twice.rows }}", "concurrency": 2}
            | {"input": {"id": "{{ row.twice }}"}},
            each("poll", "get", over="steps.sub.rows", select="id", repeat={"until": "{{ previous is not none }}"}),
        ),
        rows=ids(24),
    )
    odd = range(1, 24, 2)
    assert record.output["rows"] == [
        {"id": str(n), "twice": n * 2, "sub": n * 2, "poll": n, "_success": True} for n in odd
    ]
    assert (called(ledger, "create"), len(ledger.calls("get"))) == ([n * 2 for n in odd], 24)


async def test_a_failed_sub_flow_stops_new_rows_and_is_carried_on_by_retry(project, ledger):
    ledger.fault(error="busy", tool="get", where={"id": 2}, times=1)
    project.write(
        flow(ledger, call("write", "create", id="{{ input.id }}"), call("read", "get", id="{{ input.id }}")), "child"
    )
    step = {
        "id": "sub",
        "type": "flow",
        "flow": "child",
        "for_each": "{{ rows }}",
        "concurrency": 1,
        "input": "{{ row }}",
    }
    record = await project.run(flow(None, step), rows=ids(6))
    assert (record.error.code, called(ledger, "create")) == ("tool_error", [0, 1, 2])
    assert ((await project.retry(record.id)).output["succeeded"], called(ledger, "create")) == (6, list(range(6)))


async def test_a_dry_run_reports_and_sends_no_write(project, ledger):
    add = each("add", "create", over="steps.look.rows") | {
        "arguments": {"id": "{{ row.id }}", "note": "{{ row.note }}"}
    }
    chain = flow(ledger, each("look", "get"), add, value("after", made="{{ steps.add.rows[0].missing }}"), writes="ask")
    record = await project.run(chain, rows=[{"id": "1", "note": "x"}, {"id": "2", "note": None}], dry_run=True)
    preview = record.steps["add"].preview
    assert (record.status, called(ledger, "create"), preview.withheld, preview.left_out) == (
        "completed",
        [],
        2,
        {"note": 1},
    )
    assert preview.samples[0]["arguments"] == {"id": 1, "note": "x"}


async def test_large_results_stay_out_of_history(project, ledger):
    step = call("fetch", "big", size=50_000) | {"for_each": "{{ rows }}"}
    chain = flow(ledger, step, output="{{ steps.fetch.rows | map(attribute='fetch') | map('length') | sum }}")
    record = await project.run(chain, rows=ids(200))
    history = await project.runs.client.get_workflow_handle(record.id).fetch_history()
    assert record.output == 200 * 50_000
    assert len(history.events) < 30 and sum(event.ByteSize() for event in history.events) < 30_000


async def test_a_table_goes_on_from_batch_to_batch(project, ledger, monkeypatch):
    monkeypatch.setattr("chainstay.engine.batch_context.SLICE_SECONDS", 0.15)
    record = await project.run(flow(ledger, each("add", "create")), rows=ids(600))
    history = await project.runs.client.get_workflow_handle(record.id).fetch_history()
    assert (record.output["succeeded"], called(ledger, "create")) == (600, list(range(600)))
    assert sum(event.HasField("activity_task_scheduled_event_attributes") for event in history.events) > 1


async def test_table_files_are_read_and_written_inside_the_data_folder(project):
    (project.directory / "in.csv").write_text("Name;Zip\r\nAda;00501\r\n")
    read = {"id": "read", "type": "read_table", "path": "{{ input.file }}"}
    add = value("add", greeting="=Hi {{ row.name }}") | {"for_each": "{{ steps.read.rows }}"}
    chain = flow(
        None, read, add, {"id": "write", "type": "write_table", "path": "out/a.csv", "rows": "{{ steps.add.rows }}"}
    )
    assert (await project.run(chain, {"file": "in.csv"})).status == "completed"
    assert (project.directory / "out/a.csv").read_text().splitlines() == [
        "Name,Zip,greeting,_success",
        "Ada,00501,'=Hi Ada,true",
    ]
    (project.directory / "link").symlink_to(project.directory.parent)
    for path in ("../in.csv", "link/in.csv", str(project.directory.parent / "in.csv")):
        assert (await project.run(None, {"file": path})).error.code == "blocked"
