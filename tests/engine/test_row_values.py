"""What a table's steps do with values, and what they say about it."""

import json

import pytest

from tests.support.flows import call, each, flow, ids, value
from tests.support.scripted_server import result, scripted

ON = {"continue_on_error": True}
ROWS = {"for_each": "{{ rows }}"}


def text(said):
    return {"type": "text", "text": said}


def answering(server, **fields):
    tool = {"name": "give", "inputSchema": {"type": "object"}}
    server.pages = {None: result(tools=[tool])}
    step = call("a", "give", reply="{{ input }}") | fields
    return {"connections": {"acme": {"url": server.url, "writes": "allow"}}, "steps": [step]}


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (['{"a": 1}', '{"a": 2}'], [{"a": 1}, {"a": 2}]),
        (["1", "2"], [1, 2]),
        (["Found:", "[1]"], ["Found:", [1]]),
        (['{"a":', "1}"], {"a": 1}),
    ],
)
async def test_text_blocks_are_not_run_together(project, texts, expected):
    async with scripted() as server:
        reply = result(content=list(map(text, texts)))
        assert (await project.run(answering(server), reply)).output["result"] == expected
        record = await project.run(answering(server, into="got", **ROWS), reply, rows=ids(1))
    assert record.output["rows"][0]["got"] == expected


@pytest.mark.parametrize("table", [False, True])
async def test_a_sub_flows_failed_rows_count_in_its_parent(project, ledger, table):
    ledger.fault(error="no such item", tool="get", where={"id": 1})
    project.write(flow(ledger, each("a", "get", **ON)), "inner")
    step = {"id": "sub", "type": "flow", "flow": "inner", "rows": "{{ rows }}"} | (
        {"for_each": [1, 2]} if table else {}
    )
    record = await project.run(flow(None, step), rows=ids(3))
    counts = record.steps["sub"].rows
    assert (counts.failed, counts.errors) == (1 + table, {"tool_error": 1 + table})
    assert "no such item" in counts.first_error
    ledger.clear_faults()
    counts = (await project.retry(record.id)).steps["sub"].rows
    assert not (counts and counts.failed)
    assert len(ledger.calls("get")) == 4 * (1 + table)


async def test_a_merge_says_how_many_values_it_diverted_and_where(project, ledger):
    rows = [{"id": 0, "name": "mine"}, {"id": 1, "name": "item 1"}, {"id": 2, "name": "yours"}]
    record = await project.run(flow(ledger, each("a", "get")), rows=rows)
    assert [row.get("a_name") for row in record.output["rows"]] == ["item 0", None, "item 2"]
    [note] = record.steps["a"].notes
    assert note.startswith("2 values differed from the filled column 'name' and went to 'a_name'")
    record = await project.run(flow(ledger, each("a", "get", overwrite=["name"])), rows=rows)
    assert (record.output["rows"][0]["name"], record.steps["a"].notes) == ("item 0", [])


@pytest.mark.parametrize(
    "step",
    [call("b", "slow", seconds="{{ row.n }}"), value("b", double="{{ row.n * 2 }}")],
    ids=["argument", "template"],
)
async def test_an_ambiguous_column_is_refused_once_even_when_errors_are_allowed(project, ledger, step):
    (project.directory / "in.csv").write_text("name;n\nA;7\nB;1.000\nC;2.250\n")
    read = {"id": "a", "type": "read_table", "path": "in.csv"}
    record = await project.run(flow(ledger, read, step | {"for_each": "{{ steps.a.rows }}"} | ON))
    assert "decimal" in record.steps["b"].error.message
    assert (record.steps["b"].status, ledger.calls()) == ("failed", [])


@pytest.mark.parametrize("written", ["", " EUR"])
async def test_a_cell_keeps_its_notation_when_set_is_carried_on(project, ledger, written):
    (project.directory / "in.csv").write_text(f"price;per\n1.250{written};1\n2,5{written};0,0\n")
    tidy = value("b", n="{{ row.price | replace(' EUR', '') }}", share="{{ 1 / row.per }}")
    pay = call("c", "inspect", q={"n": "{{ row.n * 1 }}"}) | {"for_each": "{{ steps.b.rows }}"}
    read = {"id": "a", "type": "read_table", "path": "in.csv"}
    record = await project.run(flow(ledger, read, tidy | {"for_each": "{{ steps.a.rows }}"} | ON, pay))
    assert record.output["rows"][0]["q"] == {"n": 1250}
    assert (await project.retry(record.id)).output["rows"][0]["q"] == {"n": 1250}


FILE = {"type": "resource", "resource": {"uri": "repo://a.md", "text": "# A"}}


@pytest.mark.parametrize("mode", ["merge", "replace", "append"])
@pytest.mark.parametrize(
    ("reply", "rest"),
    [
        ({"content": [text("Downloaded."), FILE]}, [FILE]),
        ({"content": [FILE]}, [FILE]),
        ({"content": [text('{"n": 1}'), text("Cut short.")], "structuredContent": {"n": 1}}, [text("Cut short.")]),
        ({"content": [text("a"), text("b")], "structuredContent": {"result": ["a", "b"]}}, None),
        ({"content": [text("5")], "structuredContent": {"result": "5"}}, None),
    ],
)
async def test_a_row_keeps_what_a_tool_sends_beside_its_result(project, mode, reply, rest):
    async with scripted() as server:
        record = await project.run(answering(server, mode=mode, **ROWS), result(**reply), rows=ids(1))
    assert record.output["rows"][-1].get("a_content") == rest


async def test_an_unflagged_error_in_several_blocks_is_no_success(project):
    async with scripted() as server:
        record = await project.run(answering(server), result(content=[text("Error: no table"), text("See the docs.")]))
    assert record.error.code == "outcome_unknown"


@pytest.mark.parametrize("table", [False, True])
async def test_collecting_rounds_keeps_the_files_of_each(project, table):
    files = [{"type": "resource", "resource": {"uri": f"repo://{n}.md", "text": "# A"}} for n in range(3)]
    pages = [{"items": [{"n": n}] if n else [], "next": (n + 1) % 3} for n in range(3)]
    replies = [result(content=[text(json.dumps(page)), file]) for page, file in zip(pages, files, strict=True)]
    fields = {
        "arguments": {"reply": "{{ input[previous.next or 0] }}"},
        "repeat": {"until": "not result.next", "collect": "items"},
    }
    async with scripted() as server:
        written = answering(server, **fields, **({"for_each": [1], "mode": "replace"} if table else {}))
        output = (await project.run(written, replies)).output
    assert [row["n"] for row in output["rows"]] == [1, 2]
    content = output["rows"][0]["a_content"] if table else output["content"]
    assert [block for block in content if table or block["type"] != "text"] == files
