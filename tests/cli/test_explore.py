import shlex

from tests.support.flows import called, flow, value
from tests.support.servers import Ledger


def test_tools_shows_arguments_and_what_the_gate_would_do(shell, ledger):
    rules = [{"tool": "echo", "action": "deny"}, {"tool": "put", "when": "arguments.id > 3", "action": "ask"}]
    shell.connections({"acme": ledger.connection(tools=["get", "echo", "create", "put", "governed"], guardrails=rules)})
    listed = {tool["name"]: (tool["gate"], tool["guarded"]) for tool in shell("tools", "acme", "--json").json}
    assert listed == {
        "get": ("allow", False),
        "echo": ("deny", False),
        "create": ("ask", False),
        "put": ("ask", True),
        "governed": ("agent_only", False),
    }
    text = shell("tools", "acme").out
    assert all(
        part in text for part in ("create  (write, needs approval)", "id: integer, required", "note: string, op")
    )


def test_a_connection_is_a_name_in_a_flow_a_url_or_a_command_line(shell, ledger):
    shell.write(flow(ledger, value("v")))
    assert "create  (write, runs unasked)" in shell("tools", "acme").out
    assert "create  (write, needs approval)" in shell("tools", ledger.url).out
    with Ledger(shell.directory / "a folder", "stdio") as local:
        assert shell("call", shlex.join(local.command), "get", "id=3").json["result"]["id"] == 3
    assert "Did you mean 'acme'" in shell("tools", "acm", status=2).err
    shell.write(flow(ledger, value("v"), writes="deny"), "other")
    assert "differently" in shell("tools", "acme", status=2).err


def test_call_converts_by_the_schema_and_never_evaluates(shell, ledger):
    said = shell("call", ledger.url, "inspect", "n=10", "zip=00501", "note={{ 1 + 1 }} ${HOME}", "q.a=b")
    assert said.json["result"] == {"n": 10, "zip": "00501", "note": "{{ 1 + 1 }} ${HOME}", "q": {"a": "b"}}


def test_call_passes_the_gate(shell, ledger):
    rules = [{"tool": "create", "when": "arguments.id > 3", "action": "deny"}]
    shell.connections({"acme": ledger.connection(tools=["create", "governed"], guardrails=rules)})
    shell("call", "acme", "create", "id=1", status=3)
    for arguments, code in (("create id=4", "denied"), ("governed id=1", "blocked"), ("put id=1", "blocked")):
        assert shell("call", "acme", *arguments.split(), "--yes", "--json", status=1).json["error"]["code"] == code
    assert ledger.calls() == []
    shell("call", "acme", "create", "id=2", "--yes")
    assert called(ledger, "create") == [2]


def test_a_key_in_a_typed_url_is_neither_shown_nor_kept_with_the_run(shell, ledger):
    key = "k3y9" * 6
    assert key not in shell("tools", f"http://127.0.0.1:9/mcp?api_key={key}", status=1).err
    said = shell("call", f"{ledger.url}?api_key={key}", "get", "id=1", "--json")
    stored = [path for path in shell.settings.home.rglob("*") if path.is_file() and "secrets" not in path.parts]
    assert stored
    assert key not in said.out + said.err + "".join(path.read_text(errors="replace") for path in stored)
