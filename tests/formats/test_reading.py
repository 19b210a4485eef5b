"""Any file gives a flow or a message with a line, a cause and a remedy."""

import codecs
import copy
import json
import random
import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainstay import limits
from chainstay.errors import ChainstayError
from chainstay.formats.document import parse_document, read_document
from chainstay.formats.loading import read_flow
from chainstay.formats.native import read_connections
from chainstay.formats.writing import to_yaml
from chainstay.nodes import NODES
from tests.support.foreign import agent_flow, chain, mapped, node, rule, transform, workflow

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=100)
URL = "https://a.example/mcp"
NATIVE = {
    "inputs": {"city": {"type": "string", "default": "Zürich"}},
    "connections": {"acme": {"url": URL, "token": "${TOKEN}", "guardrails": [{"action": "ask", "when": "true"}]}},
    "steps": [
        {"id": "a", "type": "mcp_call", "connection": "acme", "tool": "t", "arguments": {"q": "{{ input.city }}"}},
        {"id": "b", "type": "wait", "duration": "1s", "after": {"a": "success"}, "retry": {"attempts": 2}},
        {"id": "c", "type": "agent", "catches": "a", "prompt": "Hi", "tools": [{"id": "t", "javascript": "return 1"}]},
    ],
}
SELF = [{"type": "mcp", "config": {"server": "self", "tools": ["t"]}}]
DOCUMENTS = {
    "native": NATIVE,
    "rulego": chain(
        [
            rule("a", "ai/mcpClient", server=URL, args='{"q": "${msg.q}"}', toolFilter=["t"]),
            rule("b", "switch", cases=[{"case": "msg.n > 1", "then": "Big"}]),
            rule("c", "restApiCall", restEndpointUrlPattern=URL, headers={"A": "b"}, body="${data}"),
            rule("d", "ai/agent", tools=SELF, messages=[{"content": "Hi"}], params={"maxTokens": 9}),
            transform("e", "return {msg: vars.x}"),
            rule("f", "join"),
        ],
        *("a Success b", "a Failure c", "b Big d", "c Success e", "d Success f", "e Success f"),
        configuration={"vars": {"x": "y"}},
    ),
    "heym": workflow(
        [
            node("a", "textInput", inputFields=[{"key": "k", "defaultValue": "v"}]),
            node("b", "switch", expression="$a.k", cases=["v"]),
            node(
                "c",
                "mcpCall",
                connection={"url": URL},
                selectedTool="t",
                toolArguments={"q": "$a.k"},
                onErrorEnabled=True,
            ),
            mapped("d", said="$c.error"),
        ],
        *("a b", "b case-0 c", "c error d"),
    ),
    "cesteral": [
        {
            "connectionId": "c",
            "toolName": "t",
            "argumentsTemplate": '{"q": {{q}}}',
            "responseMapping": {"dataPath": "a"},
        }
    ],
    "vibeflow": agent_flow({"url": URL, "authType": "bearer", "bearerToken": "t"}, toolConfig={"maxSteps": 3}),
    "robomotion": {"type": "MCP Message", "Prompt": "Hi", "MCP Servers": [{"url": URL, "name": "a"}], "Timeout": 5},
}
ODD = [
    None,
    True,
    0,
    -1,
    1.5,
    10**30,
    "",
    " ",
    "a",
    "{{",
    "${",
    "$a.",
    "[",
    "²",
    [],
    {},
    [[]],
    [None],
    ["a"],
    {"a": {}},
]


def places(value, at=()):
    yield at
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(item, (*at, key))


def mutated(document, chance):
    root = {"file": copy.deepcopy(document)}
    for _ in range(chance.randint(1, 2)):
        *path, last = chance.choice(list(places(root))[1:])
        holder = root
        for key in path:
            holder = holder[key]
        holder[last] = copy.deepcopy(chance.choice(ODD))
    return root["file"]


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_damaged_file_gives_a_flow_or_a_placed_message(tmp_path, name):
    path, chance = tmp_path / "flow.json", random.Random(name)
    for _ in range(200):
        path.write_text(json.dumps(mutated(DOCUMENTS[name], chance), indent=1))
        try:
            assert read_flow(path, NODES).checked().steps
        except ChainstayError as error:
            assert re.match(rf"{re.escape(str(path))}:\d+: ", error.message)


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_file_reads_alike_however_it_was_saved(tmp_path, name):
    tabbed, yaml = json.dumps(DOCUMENTS[name], indent="\t", ensure_ascii=False), to_yaml(DOCUMENTS[name])
    flows = []
    for suffix, text in ((".json", tabbed), (".yaml", tabbed), (".yaml", yaml)):
        for content in (text.encode(), codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(), text.encode("utf-16")):
            (path := tmp_path / f"flow{suffix}").write_bytes(content)
            flows.append(read_flow(path, NODES).checked().model_dump(exclude={"origin"}))
    assert all(flow == flows[0] for flow in flows)


def test_a_desktop_clients_file_gives_connections(tmp_path):
    text = json.dumps({"mcpServers": {"acme": {"type": "http", "url": URL}}, "theme": "dark"}, indent="\t")
    (path := tmp_path / ".mcp.json").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert read_connections(read_document(path)).connections["acme"].url == URL


TEXT = st.text() | st.lists(st.sampled_from([*"\n\r\t #:'\"{-a\x85\u2028", "<<", "01", "1e3", "null", "~"])).map(
    "".join
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8)


@SEEDED
@given(VALUES)
def test_what_is_written_is_read_back(value):
    assert parse_document(to_yaml({"a": value}), Path("x.yaml")).data == {"a": value}
    document = parse_document(json.dumps(value, indent=1), Path("x.json"))
    assert (document.data, set(document.lines)) == (value, set(places(value)))


PIECES = [
    *"[]{}:,-?|>'\"\\#\n\t \0",
    "&a ",
    "*a",
    "<<: ",
    "!t ",
    "a: ",
    "---\n",
    "%YAML 1.",
    "\\U",
    "\\ud800",
    "99999999",
    "1",
]


@settings(SEEDED, max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.sampled_from(["x.yaml", "x.json"]))
def test_any_text_gives_json_data_or_a_message(text, name):
    with suppress(ChainstayError):
        assert json.dumps(parse_document(text, Path(name)).data, allow_nan=False, ensure_ascii=False).encode()


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
STEP = "steps:\n  - id: a\n    type: log\n"
FAULTS = {
    "alias bomb": ("f.yaml", BOMB, "f.yaml:16: more than the limit of 200,000 values"),
    "deep yaml": ("f.yaml", "a:\n  " + "[" * 100_000, "f.yaml:2: nested more than the limit of 64"),
    "deep json": ("f.json", "\n" + "[" * 100_000, "f.json:2: nested more than the limit of 64"),
    "wide json": ("f.json", "[" + "0," * 300_000 + "0]", "limit of 200,000 values"),
    "large": ("f.yaml", "#" * (limits.FILE_BYTES + 1), "larger than the limit"),
    "not utf-8": ("f.yaml", b"a: 1\nb: caf\xe9", "f.yaml:2: this is not UTF-8 text. Save it as UTF-8."),
    "twice": ("f.json", '{"a": 1,\n"a": 2}', "f.json:2: the key 'a' appears twice. Remove one."),
    "comma": ("f.json", '{"a": 1,\n"b": }', "f.json:2: not valid JSON"),
    "tab": ("f.yaml", "steps:\n\t- id: a", "Indent with spaces"),
    "unquoted": ("f.yaml", STEP + "    message: {{ input.x }}", "f.yaml:4: a key must be plain text. Put quotes"),
    "misspelt": (
        "f.yaml",
        STEP + "    mesage: x",
        "f.yaml:4: steps[0].mesage: there is no field 'mesage'. Did you mean",
    ),
    "no step": ("f.yaml", STEP + "    message: '{{ steps.b }}'", "f.yaml:4: steps[0].message: there is no step 'b'"),
    "long sum": ("f.yaml", STEP + "    message: '{{ " + "1+" * 250 + "1 }}'", "f.yaml:4: steps[0].message"),
    "fence": ("f.json", "```json\n{}\n```", "f.json:1: this starts with a Markdown fence"),
    "empty": ("f.json", "", "a flow needs `steps`"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_refused_with_its_line_and_cause(refusal, fault):
    name, content, said = FAULTS[fault]
    assert said in refusal(content, name)
