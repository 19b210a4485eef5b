import csv
import json

import pytest

from tests.support.flows import call, called, each, flow, value


def read_csv(path):
    return list(csv.DictReader(path.open(encoding="utf-8-sig")))


def test_standard_output_is_only_the_output_and_inputs_follow_their_schema(shell):
    inputs = {"zip": {"type": "string"}, "n": {"type": "integer"}}
    steps = [{"id": "tell", "type": "log", "message": "\x1b[2J{{ input.zip }}"}, value("v", all="{{ input }}")]
    said = shell("run", shell.write({"inputs": inputs, "steps": steps}), "-i", "zip=1.10", "-i", "n=7")
    assert said.json == {"all": {"zip": "1.10", "n": 7}}
    assert "tell: \\u001b[2J1.10" in said.err
    assert "v: completed" in said.err


def test_a_failure_is_status_1_and_json_gives_the_record(shell):
    path = shell.write({"steps": [value("v"), {"id": "stop", "type": "fail", "message": "No stock."}]})
    said = shell("run", path, "--id", shell.id, status=1)
    assert said.out == ""
    assert "step stop: No stock." in said.err
    record = shell("status", shell.id, "--json").json
    assert (record["status"], record["error"]["code"], record["error"]["step"]) == ("failed", "failed", "stop")
    assert record["steps"]["v"]["status"] == "completed"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-i", "n=x"], "expected an integer"),
        (["--out", "out.pdf"], ".csv"),
        (["--out", "absent/out.csv"], "does not exist"),
        (["--out", "rows.csv"], "overwrite"),
        (["--rows", "broken.jsonl"], "line 2"),
    ],
)
def test_what_is_bad_is_found_before_anything_runs(shell, ledger, options, cause):
    (shell.directory / "broken.jsonl").write_text('{"id": 1}\n{"id":\n')
    path = shell.write(flow(ledger, each("make", "create"), inputs={"n": {"type": "integer", "default": 1}}))
    assert cause in shell("run", path, "--rows", shell.table(1), "--id", shell.id, *options, status=2).err
    assert "There is no run" in shell("status", shell.id, status=2).err
    assert ledger.calls() == []


def test_a_slip_in_a_late_script_stops_the_writes_before_it(shell, ledger):
    path = shell.write(flow(ledger, call("make", "create", id=1), {"id": "js", "type": "script", "javascript": "1 +"}))
    assert "SyntaxError" in shell("run", path, status=2).err
    assert ledger.calls() == []


def test_an_id_used_again_gives_that_run(shell, ledger):
    path = shell.write(flow(ledger, call("make", "create", id="{{ input.n }}")))
    first = shell("run", path, "--id", shell.id, "-i", "n=1")
    again = shell("run", path, "--id", shell.id, "-i", "n=1")
    assert again.json == first.json
    assert "exists already" in again.err
    assert "Choose another" in shell("run", path, "--id", shell.id, "--dry-run", status=2).err
    assert "Choose another" in shell("run", shell.write(flow(None, value("v")), "b"), "--id", shell.id, status=2).err
    assert called(ledger, "create") == [1]


def test_a_failed_table_gives_its_rows_and_retry_redoes_only_the_rest(shell, ledger):
    ledger.fault(tool="create", where={"id": 3}, error="out of stock", times=1)
    path = shell.write(flow(ledger, each("make", "create", concurrency=1)))
    options = ["--rows", shell.table(1, 2, 3, 4, 5), "--limit", 4, "--out", "out.csv", "--id", shell.id]
    said = shell("run", path, *options, status=1)
    assert "1 row failed in make (1 tool_error)" in said.err
    assert f"chainstay status {shell.id} --out" in said.err
    assert not (shell.directory / "out.csv").exists()
    shell("status", shell.id, "--out", "so-far.csv")
    assert [row["_success"] for row in read_csv(shell.directory / "so-far.csv")][:3] == ["true", "true", "false"]
    assert shell("retry", shell.id, "--out", "out.csv").json["succeeded"] == 4
    assert [row["id"] for row in read_csv(shell.directory / "out.csv")] == ["1", "2", "3", "4"]
    assert [called(ledger, "create").count(each) for each in (1, 2, 4, 5)] == [1, 1, 1, 0]


def test_a_large_table_is_printed_whole_unless_it_went_to_a_file(shell):
    path = shell.write({"steps": [value("v")], "output": {"rows": "{{ rows }}", "more": [1, "{{ rows }}"]}})
    rows = [{"id": str(number)} for number in range(2500)]
    assert shell("run", path, "--rows", shell.table(*range(2500)), "--id", shell.id).json == {
        "rows": rows,
        "more": [1, rows],
    }
    assert shell("resume", shell.id, "--out", "out.json").json["rows"]["rows"] == 2500
    assert json.loads((shell.directory / "out.json").read_text()) == rows


def test_an_output_that_is_no_table_goes_only_to_json_and_is_not_lost(shell):
    said = shell("run", shell.write(flow(None, value("v", a=1))), "--id", shell.id, "--out", "out.csv", status=2)
    assert said.json == {"a": 1}
    assert "Use a .json file" in said.err
    shell("status", shell.id, "--out", "out.json")
    assert json.loads((shell.directory / "out.json").read_text()) == {"a": 1}


def test_a_dry_run_reports_and_writes_nothing(shell, ledger):
    (shell.directory / "out.csv").write_text("earlier results")
    step = each("make", "create", continue_on_error=True)
    said = shell("run", shell.write(flow(ledger, step)), "--rows", shell.table(1, "x"), "--dry-run", "--out", "out.csv")
    assert "1 row cannot be sent" in said.err
    assert 'create {"id":1}' in said.err
    assert ledger.calls() == []
    assert (shell.directory / "out.csv").read_text() == "earlier results"


def test_progress_notifications_show(shell, ledger):
    said = shell("run", shell.write(flow(ledger, call("work", "progress", steps=2, seconds=0.9))))
    assert " of 2, step " in said.err


def test_runs_and_audit_list_what_happened(shell, ledger):
    shell("run", shell.write(flow(ledger, call("make", "create", id=1), writes="ask")), "--yes", "--id", shell.id)
    assert shell.id in [each["id"] for each in shell("runs", "--json", "--status", "completed").json]
    assert shell.id in shell("runs").out
    [line] = [each for each in shell("audit", shell.id, "--json").json if each["kind"] == "call"]
    assert (line["tool"], line["outcome"]) == ("create", "succeeded")
    assert line["decided_by"].endswith("(--yes)")
    assert 'acme create {"id":1}  succeeded' in shell("audit", shell.id).out


def test_a_run_under_another_key_is_listed_and_names_the_key(shell, monkeypatch):
    monkeypatch.setenv("CHAINSTAY_ENCRYPTION_KEY", "0123456789abcdef" * 4)
    shell("run", shell.write(flow(None, value("v"))), "--id", shell.id)
    monkeypatch.delenv("CHAINSTAY_ENCRYPTION_KEY")
    assert {each["id"]: each["status"] for each in shell("runs", "--json").json}[shell.id] == "completed"
    assert "CHAINSTAY_ENCRYPTION_KEY" in shell("status", shell.id, status=1).err
