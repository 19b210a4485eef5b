import subprocess
import sys
from pathlib import Path

import jsonschema_rs

from chainstay.formats.document import read_document
from tests.support.flows import call, flow, value

ROOT = Path(__file__).parents[2]
BROKEN = """\
steps:
  - {id: a, type: mcp_call, connection: nowhere, tool: get}
  - {id: b, type: script, javascript: "return 1 +"}
  - {id: c, type: set, values: {x: "{{ steps.zz }}"}, retri: 2}
  - {id: d, type: flow, flow: inner}
  - {id: e, type: flow, flow: absent}
"""


def test_check_reports_every_problem_at_once(shell):
    shell.write("steps:\n  - {id: a, type: sett}\n", "inner")
    lines = shell("check", shell.write(BROKEN), status=2).err.splitlines()
    places = [line.partition(": ")[0].removeprefix("flows/") for line in lines[:-1]]
    assert places == ["flow.yaml:2", "flow.yaml:3", "flow.yaml:4", "flow.yaml:4", "flow.yaml:6", "inner.yaml:2"]
    assert "SyntaxError" in lines[1]


def test_a_broken_connections_file_hides_no_other_problem(shell):
    shell.settings.connections.write_text("connections:\n  acme: {urll: http://127.0.0.1:9}\n")
    said = shell("check", shell.write(BROKEN), status=2)
    assert all(cause in said.err for cause in ("connections.yaml:2", "SyntaxError", "retri"))


def test_check_live_names_a_renamed_argument_and_bad_literals(shell, ledger):
    sound = shell.write(flow(ledger, call("make", "create", id="{{ input.n }}"), call("look", "get", id="7")))
    assert "is valid" in shell("check", "--live", sound).err
    ledger.fault(tool="create", rename={"id": "key"})
    broken = shell.write(flow(ledger, call("a", "gett"), call("b", "get", id="x"), call("c", "governed", id=1)), "b")
    said = shell("check", "--live", sound, broken, status=2).err
    assert any(all(part in line for part in ("flow.json:", "make", "'id'", "key")) for line in said.splitlines())
    assert all(cause in said for cause in ("Did you mean 'get'", "expected an integer", "governed write"))
    assert ledger.calls() == []


def test_graph_shows_order_labels_and_catchers(shell):
    steps = [value("end") | {"name": 'say "<hi>"'}, value("b"), value("c") | {"after": {"b": "yes"}}]
    said = shell("graph", shell.write({"steps": [*steps, value("d") | {"catches": "b"}]}))
    assert '    s0["end: say #34;#60;hi#62;#34;<br>set"]' in said.out
    assert said.out.splitlines()[-3:] == ["    s0 --> s1", '    s1 -->|"yes"| s2', '    s1 -.->|"error"| s3']


def test_the_schema_takes_real_flows_and_refuses_slips(shell):
    validator = jsonschema_rs.validator_for(shell("schema").json)
    documents = [read_document(path).data for path in [*ROOT.glob("flows/*.yaml"), *ROOT.glob("chainstay/*/*.yaml")]]
    agent = {"id": "a", "type": "agent", "prompt": "Hi", "tools": ["other", {"name": "f", "javascript": "return 1"}]}
    for document in [*documents, {"mcpServers": {"a": {"type": "http", "url": "u", "oauth": True}}, "steps": [agent]}]:
        validator.validate(document)
    for slip in ({"id": "a", "type": "sett"}, value("a") | {"retri": 1}, {"id": "a", "type": "mcp_call"}):
        assert not validator.is_valid({"steps": [slip]})


def test_the_node_reference_is_current(shell):
    current = shell("schema", "--markdown").out
    assert (ROOT / "docs/nodes.md").read_text() == current, "Run: chainstay schema --markdown > docs/nodes.md"


def test_help_and_the_file_commands_leave_the_heavy_libraries_alone(shell, ledger):
    def imported(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "chainstay", *map(str, arguments)]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
        return {line.rpartition("|")[2].strip() for line in lines}

    assert imported("--help").isdisjoint({"temporalio", "mcp", "anthropic", "rich", "pydantic"})
    path = shell.write(flow(ledger, call("look", "get", id=1)))
    assert imported("check", "--live", path).isdisjoint({"temporalio", "anthropic"})
