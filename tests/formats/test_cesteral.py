import pytest

ROWS = [{"id": "1", "Full Name": 'Ann "A"\nLee'}, {"id": "2", "Full Name": None}]
PER_ROW = """\
connectionId: conn_acme
toolName: inspect
argumentsMode: dynamic
argumentsTemplate: |
  { "n": {{id}}, "note": "{{Full Name}}", "q": {"found": {"tier": "t{{ id }}"}} }
iterationMode: per_row
continueOnError: true
responseMapping:
  dataPath: q.found
  outputMode: merge
"""
ITEMS = {"connectionId": "conn_acme", "toolName": "list_items", "responseMapping": {"dataPath": "items"}}
GET = {"connectionId": "conn_acme", "toolName": "get", "argumentsTemplate": '{"id": "{{id}}"}'}


@pytest.fixture
def acme(project, ledger):
    project.connections({"conn_acme": ledger.connection()})
    return ledger


async def test_each_row_is_called_and_merged(both, acme):
    acme.fault(error="no such company", where={"n": 2})
    good, bad = (await both(PER_ROW)(rows=ROWS)).output
    assert good == {**ROWS[0], "tier": "t1", "_success": True}
    assert (bad["_success"], bad["_error"]) == (False, "inspect failed: no such company")
    notes = {call["arguments"]["n"]: call["arguments"].get("note", "left out") for call in acme.calls()}
    assert notes == {1: ROWS[0]["Full Name"], 2: "left out"}


async def test_a_list_runs_in_sequence_and_a_static_call_needs_no_table(both, acme):
    record = await both([ITEMS, GET | {"iterationMode": "per_row"}])()
    assert record.output == [{"name": f"item {n}", "id": n, "_success": True} for n in range(3)]


async def test_single_mode_calls_once_with_the_first_row(project, acme):
    record = await project.run(GET | {"responseMapping": {"outputMode": "append"}}, rows=ROWS)
    assert [row["id"] for row in record.output] == ["1", "2", 1]
    assert len(acme.calls()) == 1


async def test_static_arguments_go_as_they_are_under_the_connections_policy(project, acme):
    node = {"connectionId": "conn_acme", "toolName": "create", "arguments": {"id": 1, "note": "{{id}} ${HOME}"}}
    waiting = await project.run(node, rows=ROWS)
    assert (waiting.status, acme.calls()) == ("waiting", [])
    await project.decide(waiting.id, "approve")
    assert [call["arguments"] for call in acme.calls()] == [node["arguments"]]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"iterationMode": "batch"}, "'batch' is not supported"),
        ({"responseMaping": {}}, "Did you mean 'responseMapping'?"),
        ({"argumentsTemplate": '{"id": {{id}},}'}, "not a JSON object"),
        ({"argumentsTemplate": '{"id": "{{id | upper}}"}'}, "has '|' where '}' should be"),
    ],
)
def test_what_is_unsupported_is_refused_by_name_and_place(refusal, change, said):
    assert said in refusal(GET | change)
