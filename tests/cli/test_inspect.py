"""`runs` with its filters, and `status --step`."""

import time

from tests.support.flows import call, each, flow, sub_flow, value


def test_a_steps_output_is_what_later_steps_read(shell, ledger, claude):
    claude(lambda request: "Hello.")
    ledger.fault(tool="get", where={"id": 2}, error="Gone")
    shell.write({"steps": [value("x", x="{{ input.n }}")]}, "inner")
    pages = call("pages", "list_items", cursor="{{ previous.next_cursor }}")
    steps = [
        call("one", "get", id=1),
        call("large", "big", size=300_000),
        each("table", "get", continue_on_error=True, keep="row.id != '3'"),
        each("keyed", "create", once="{{ row.id }}"),
        {"id": "review", "type": "approval", "for_each": "{{ rows }}", "message": "Yes?"},
        {"id": "check", "type": "approval", "message": "Yes?"},
        {"id": "ask", "type": "agent", "prompt": "Hi."},
        {"id": "prompts", "type": "agent", "prompt": "Hi.", "for_each": "{{ rows }}"},
        {"id": "code", "type": "script", "javascript": "return [1]"},
        {"id": "nap", "type": "wait", "duration": "1ms"},
        {"id": "say", "type": "log", "message": "Hi."},
        pages | {"repeat": {"until": "not result.next_cursor", "collect": "items"}},
        sub_flow("part", "inner", input={"n": 1}),
        sub_flow("parts", "inner", input={"n": "{{ row.id }}"}, for_each="{{ rows }}"),
        call("allowed", "fail", message="no") | {"continue_on_error": True},
        call("broken", "fail", message="no"),
        value("mend", x=2) | {"catches": ["broken"], "recover": True},
        value("never", x=1) | {"when": False},
    ]
    path = shell.write(flow(ledger, *steps, output={step["id"]: f"{{{{ steps.{step['id']} }}}}" for step in steps}))
    read = shell("run", path, "--rows", shell.table(1, 2, 3), "--id", shell.id, "--yes").json
    read["broken"] = None  # They read its catcher's.
    assert {name: shell("status", shell.id, "--step", name, "--json").json for name in read} == read
    assert "Did you mean 'table'" in shell("status", shell.id, "--step", "tabel", status=2).err


def test_runs_are_filtered_by_flow_and_time_and_have_their_figures(shell, ledger):
    name = shell.settings.task_queue
    ledger.fault(tool="get", where={"id": 2}, error="Gone")
    shell("run", shell.write({"steps": [value("x", x=1)]}))
    path = shell.write(flow(ledger, each("get", "get", concurrency=1)), name)
    shell("run", path, "--rows", shell.table(1, 2), "--id", shell.id, status=1)
    while not (found := shell("runs", "--flow", name, "--since", "1h", "--status", "failed", "--json").json):
        time.sleep(0.1)  # Temporal's list lags a little.
    assert [(each["id"], each["rows"]["succeeded"], each["rows"]["failed"]) for each in found] == [(shell.id, 1, 1)]
    assert "1 succeeded, 1 failed  tool_error:" in shell("runs", "--flow", name).out
    assert shell("runs", "--flow", name, "--since", "2999-01-01", "--json").json == []
    assert "is not a time" in shell("runs", "--since", "soon", status=2).err
