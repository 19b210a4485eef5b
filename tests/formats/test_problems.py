"""Every problem in another product's file is reported at once, and no setting is dropped without a word."""

import asyncio
import json
import random
from copy import deepcopy

import pytest

from chainstay.errors import ChainstayError
from chainstay.formats.loading import read_flow
from chainstay.nodes import NODES
from tests.support.foreign import agent_flow, chain, mapped, node, rule, transform, workflow

RULEGO = chain(
    [
        rule("a", "functions"),
        rule("b", "ai/mcpClient", toolName="${include('x')}", args="{oops"),
        rule("c", "ai/agent", model="gpt-4o", maxStep="many", params={"stop": ["."], "responseFormat": "xml"}),
        rule("d", "fork"),
        rule("f", "ai/agent", maxStep=1.5),
        rule("e", "delay"),
        rule("e", "fork"),
    ],
    *("a Success b", "b Failure c", "c Success d", "d Success e", "e Success d", "e Success z", "e Success f"),
    disabled=True,
)
HEYM = workflow(
    [
        node("a", "slack"),
        mapped("b", x="$a.text.zip()", y="$nobody.text", z="$a.text"),
        node("c", "agent", guardrailsEnabled=True, skills=[{}], outputType="image"),
        node("d", "execute", executeDoNotWait=True),
        mapped("e", x="$d.outputs", y="$b.x"),
    ],
    *("a b", "b c", "c review d", "d e", "e z"),
)
VIBEFLOW = agent_flow({"authType": "basic"}, {"id": "db", "nodeType": "query"}, model="gpt-4o", operation="draw")
CESTERAL = [{"connectionId": "crm", "iterationMode": "often", "tool": "a", "rows": 1}]
ROBOMOTION = {"type": "MCP Message", "Max Tokens": "many", "Use AI Credits": True, "Colour": "red"}


@pytest.mark.parametrize(
    ("document", "places"),
    [
        (RULEGO, "disabled type server toolName args model maxStep stop responseFormat id nodes[4] delayMs id toId"),
        (
            HEYM,
            "type value value guardrailsEnabled skills outputType "
            "executeDoNotWait executeWorkflowId sourceHandle target",
        ),
        (VIBEFLOW, "url authType nodeType model operation"),
        (CESTERAL, "toolName iterationMode tool rows"),
        (ROBOMOTION, "Prompt MCP_Servers Max_Tokens Use_AI_Credits Colour"),
    ],
)
def test_each_problem_is_reported_once_and_causes_no_other(refusal, document, places):
    message = refusal(document)
    found = [line.split(": ")[1].rpartition(".")[2].replace(" ", "_") for line in message.splitlines()]
    assert sorted(found) == sorted(places.split()), message


async def test_check_adds_the_problems_of_scripts_and_sub_flows_to_those_of_the_file(idle_project):
    nodes = [rule("a", "functions"), transform("b", "return {"), rule("c", "flow", targetId="absent")]
    path = idle_project.write(chain(nodes, "a Success b", "b Success c"))
    said = (await asyncio.to_thread(idle_project.cli, "check", str(path))).stderr
    assert all(words in said for words in ("'functions'", "SyntaxError", "no flow 'absent'", "3 problems")), said


@pytest.mark.parametrize(
    ("document", "names"),
    [
        (
            rule("a", "ai/agent", url="https://a.example", key="k", params={"topP": 1, "keepThink": False}),
            "topP url key",
        ),
        (
            rule("a", "restApiCall", restEndpointUrlPattern="http://a.example", insecureSkipVerify=True),
            "insecureSkipVerify",
        ),
        (chain([rule("a", "fork"), rule("b", "join", timeout=5)], "a Success b"), "timeout"),
        (chain([rule("a", "fork", novel=1)], configuration={"secrets": {"a": "b"}}), "secrets novel"),
        (node("a", "llm", temperature=0.7, fallbackModel="b", batchModeEnabled=False), "temperature fallbackModel"),
        (node("a", "throwError", httpStatusCode=400, pinnedData={"a": 1}), "httpStatusCode pinnedData"),
        (
            agent_flow({"url": "https://a.example", "headers": {"a": "b"}}, baseUrl="https://b.example"),
            "headers baseUrl",
        ),
        ({"config": {"connectionId": "crm", "toolName": "a"}, "retries": 2}, "retries"),
    ],
)
def test_a_setting_that_has_no_effect_is_named(tmp_path, document, names):
    (path := tmp_path / "flow.json").write_text(json.dumps(document))
    assert " ".join(read_flow(path, NODES).checked().origin.notes).split("`")[1::2] == names.split()


async def test_check_and_run_name_such_settings_too(idle_project):
    path = idle_project.write(node("a", "set", mappings=[{"key": "a", "value": "b"}], novel=True))
    for command in ("check", "run"):
        done = await asyncio.to_thread(idle_project.cli, command, str(path))
        assert (done.returncode, "sets `novel`, which has no effect" in done.stderr) == (0, True), done.stderr


def places_in(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(inner)


SOUND_RULEGO = chain(
    [
        rule("a", "inclusive", cases=[{"case": "msg.a", "then": "A"}]),
        rule("b", "ai/agent", images=["${a}"], messages=[{"content": "Hi"}], params={"responseFormat": "json_object"}),
        rule("c", "ai/agent", tools=[{"type": "mcp", "config": {"server": "run it", "tools": ["a"]}}]),
        rule("d", "join"),
        rule("e", "metadataTransform", mapping={"a": "b.msg.a"}),
        rule("f", "restApiCall", restEndpointUrlPattern="http://a.example", body="{}", headers={"a": "b"}),
    ],
    *("a A b", "a Default c", "b Success d", "c Failure d", "d Success e", "e Success f"),
)
SOUND_HEYM = workflow(
    [
        node("a", "variable", variableName="v", variableValue="$input.a", variableType="array", onErrorEnabled=True),
        node(
            "b", "agent", hitlEnabled=True, imageInputEnabled=True, imageInput="$a.b", mcpConnections=[{"command": "x"}]
        ),
        node("c", "http", curl="curl -m 5 http://a.example/$vars.v -d a=$b.text"),
        node("d", "condition", condition="$c.status > 1"),
        node("e", "execute", executeWorkflowId="other", executeInput="$c.body"),
    ],
    *("a b", "b c", "c d", "d true e"),
)


MORE_RULEGO = chain(
    [rule("a", "log", jsScript="return ''"), rule("b", "end"), rule("c", "ai/mcpClient")], "a Success b"
)
MORE_HEYM = workflow([node("a", "textInput", inputFields=[{"key": "k"}]), mapped("b", x="$a.k")], "a b")
SOUND_VIBEFLOW = agent_flow({"url": "https://a.example"}, {"id": "s", "data": {"nodeType": "start"}}, toolConfig={})
SOUND_CESTERAL = {"config": {"connectionId": "crm", "toolName": "a", "responseMapping": {}}}
SOUND_ROBOMOTION = {
    "type": "MCP Message",
    "Prompt": {"scope": "Custom", "name": "Hi"},
    "MCP Servers": [{"url": "http://a.example", "name": "a", "tool_configuration": {}}],
}


@pytest.mark.parametrize(
    "document",
    [SOUND_RULEGO, MORE_RULEGO, SOUND_HEYM, MORE_HEYM, SOUND_VIBEFLOW, SOUND_CESTERAL, SOUND_ROBOMOTION],
)
def test_a_new_setting_is_used_refused_or_named_wherever_it_stands(tmp_path, document):
    def what_becomes_of(content):
        (path := tmp_path / "flow.json").write_text(json.dumps(content))
        file = read_flow(path, NODES)
        return str([file.native, file.notes, file.untranslated])

    whole = [deepcopy(document)]
    assert "no effect" not in what_becomes_of(document)
    for holder, key in list(places_in(whole)):
        if isinstance(holder[key], dict) and key != "position":
            holder[key]["novel"] = "1"
            assert "novel" in what_becomes_of(whole[0]), (key, holder[key])
            del holder[key]["novel"]


@pytest.mark.parametrize("document", [SOUND_RULEGO, SOUND_HEYM, RULEGO, HEYM, VIBEFLOW, CESTERAL, ROBOMOTION])
def test_a_file_with_any_values_changed_loads_or_is_refused_with_a_reason(tmp_path, document):
    chance, path = random.Random(1), tmp_path / "flow.json"
    for _ in range(150):
        changed = deepcopy(document)
        for holder, key in chance.sample(list(places_in(changed)), 2):
            holder[key] = chance.choice([None, "", "a", "${", "${global.a}", "$global.a", 1.5, True, [1], {"a": []}])
        path.write_text(json.dumps(changed))
        try:
            assert read_flow(path, NODES).checked().steps
        except ChainstayError as error:
            assert (error.code, "flow.json:" in error.message) == ("invalid_flow", True), changed
