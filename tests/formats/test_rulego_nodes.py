"""RuleGo's nodes that work by expression, its global scripts, and the settings of its agent."""

import json

import pytest

from tests.support.claude_script import by_turn, reply, tool_use
from tests.support.foreign import chain, rule, transform


def reached(record):
    assert record.error is None
    return sorted(each["node"] for each in record.output)


async def test_a_node_without_an_id_is_named_by_its_index(both):
    nodes = [{"type": "fork"}, transform("", "return {msg: 'hi'};"), {"id": "note", "type": "comment"}]
    record = await both(chain(nodes, "node0 Success node1"))()
    assert [(each["node"], each["data"]) for each in record.output] == [("node1", "hi")]


async def test_a_script_may_come_from_a_global_in_whole_or_in_part(both, monkeypatch):
    monkeypatch.setenv("CHAINSTAY_GLOBAL_JS", "return msg.heat > 10; // {{ hot }}")
    monkeypatch.setenv("CHAINSTAY_GLOBAL_SITE_LIMIT", "40")
    script = "return {msg: `${msg.heat - ${global.site.limit}} ${vars.unit} ` + vars.unit + '{{'};"
    nodes = [rule("hot", "jsFilter", jsScript="${global.js}"), transform("over", script)]
    run = both(chain(nodes, "hot True over", configuration={"vars": {"unit": "C"}}))
    assert (await run({"msg": {"heat": 41}})).output[0]["data"] == "1 C C{{"
    assert (await run({"msg": {"heat": 3}})).output[0]["relation"] == "False"


async def test_inclusive_takes_every_case_that_matches(both):
    cases = [{"case": "msg.n > 1", "then": "A"}, {"case": "${msg.n > 2}", "then": "B"}, {"case": "msg.x", "then": "A"}]
    nodes = [rule("pick", "inclusive", cases=cases), *(transform(name, "return {};") for name in "abc")]
    run = both(chain(nodes, "pick A a", "pick B b", "pick Default c"))
    assert [reached(await run({"msg": {"n": n, "x": n == 3}})) for n in (1, 2, 3)] == [["c"], ["a"], ["a", "b"]]


@pytest.mark.parametrize(
    ("every", "expected"), [(True, ["True", "False", "False"]), (False, ["True", "True", "False"])]
)
async def test_a_field_filter_looks_for_keys(both, every, expected):
    run = both(rule("has", "fieldFilter", checkAllKeys=every, dataNames="a, b", metadataNames="m"))
    given = [{"msg": {"a": 0, "b": None}, "metadata": {"m": ""}}, {"msg": {"a": 1}}, {"msg": "a b"}]
    assert [(await run(each)).output[0]["relation"] for each in given] == expected


async def test_expressions_replace_the_data_and_change_the_metadata(both):
    nodes = [
        rule("shape", "exprTransform", mapping={"name": "upper(msg.name)", "hot": "msg.heat > 50"}),
        rule("mark", "metadataTransform", mapping={"hot": "msg.hot"}),
        rule("pick", "exprTransform", expr="msg.name + metadata.site"),
        rule("fresh", "metadataTransform", mapping={"was": "metadata.hot"}, isNew=True),
    ]
    run = both(chain(nodes, "shape Success mark", "mark Success pick", "pick Success fresh"))
    [ending] = (await run({"msg": {"name": "ada", "heat": 60}, "metadata": {"site": "7"}})).output
    assert (ending["data"], ending["metadata"]) == ("ADA7", {"was": "true"})


async def test_an_agents_limit_images_and_response_format_are_honoured(both, claude, ledger):
    api = claude(by_turn(reply(tool_use("echo", {"text": "x" * 99})), '{"n": 1}'))
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    params = {
        "responseFormat": "json_schema",
        "jsonSchema": json.dumps(schema),
        "extraFields": {"reasoning_effort": "low"},
    }
    tools = [{"type": "mcp", "config": {"server": ledger.url}}]
    agent = rule("ask", "ai/agent", maxToolOutputLength=10, images=["${metadata.photo}"], params=params, tools=tools)
    run = both(chain([agent, rule("next", "exprTransform", expr="msg.n + 1")], "ask Success next"))

    record = await run({"msg": "Count.", "metadata": {"photo": "https://a.example/a.png"}})

    first, second = api.requests[:2]
    assert (record.output[0]["data"], first["output_config"].keys()) == ("2", {"format", "effort"})
    image = {"type": "image", "source": {"type": "url", "url": "https://a.example/a.png"}}
    assert [each["content"] for each in first["messages"]] == ["Count.", [image]]
    assert "the first 10 of its" in second["messages"][-1]["content"][0]["content"][-1]["text"]
