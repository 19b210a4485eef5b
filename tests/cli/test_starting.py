"""The slips that a command names before it starts a run, and the options for a table."""

import os
from unittest.mock import patch

from tests.support.flows import call, each, flow, value


def test_a_flow_is_found_by_its_name(shell):
    shell.write({"name": "greet", "steps": [value("a", said="hi")]}, "hello")
    assert shell("run", "greet").json == shell("run", "hello").json == {"said": "hi"}
    assert "Did you mean 'greet'?" in shell("run", "gret", status=2).err


def test_a_mistyped_command_gets_a_suggestion(shell):
    assert "Did you mean 'status'?" in shell("stauts", status=2).err


def test_forgotten_rows_are_named_before_any_write(shell, ledger):
    path = shell.write(flow(ledger, call("make", "create", id=1), value("count", n="{{ rows | length }}")))
    said = shell("run", path, status=2).err
    assert "step count reads `rows`" in said and "--rows" in said and "started" not in said
    assert ledger.calls() == []
    assert shell("run", path, "--input", '{"rows": [1]}').json == {"n": 1}
    assert shell("run", shell.write({"steps": [value("a", n="{{ rows | default([]) }}")]})).json == {"n": []}


def test_the_table_options_and_the_flow_s_columns_apply_to_rows(shell, ledger):
    (shell.directory / "in.csv").write_bytes("id;day;name\n1.000;1/2/2027;Иван\nTotal;;\n".encode("cp1251"))
    path = shell.write(flow(ledger, each("make", "create"), columns={"id": "integer", "day": "date"}))
    command = ["run", path, "--rows", "in.csv"]
    for option in (["--decimal", ","], ["--dates", "dmy"], ["--totals", "drop"]):
        said = shell(*command, status=2).err
        assert "Windows-1251" in said and option[0] in said.splitlines()[-1]
        command += option
    [row] = shell(*command).json["rows"]
    assert row == {"id": 1000, "day": "2027-02-01", "name": "Иван", "_success": True}
    assert "--dates applies to" in shell("run", path, "--dates", "dmy", status=2).err


@patch.dict(os.environ, {"CS_SET": "outside"})
def test_check_names_unset_variables_and_a_dotenv_file_sets_them(shell):
    used = {"url": "http://127.0.0.1:9", "token": "${CS_TOKEN}"}
    shell.connections({"acme": used, "other": used | {"token": "${CS_UNUSED}"}})
    words = value("a", text="${CS_WORD} ${CS_SET} ${CS_SPARE:-x} {{ '${CS_QUOTED}' }}")
    path = shell.write({"steps": [call("b", "get") | {"when": False}, words]})
    assert "not set here: CS_TOKEN, CS_WORD." in shell("check", path).err
    (shell.directory / ".env").write_text("\ufeffexport CS_WORD='a$b ${c}'\r\nCS_SET=inside\nCS_TOKEN=t0ken-t0ken\n")
    assert "not set" not in shell("check", path).err
    assert shell("run", path).json == {"text": "a$b ${c} outside x ${CS_QUOTED}"}
