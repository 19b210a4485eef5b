"""`retry --reload`, `--only`, and an id that is used again."""

import pytest

from tests.support.flows import call, called, create, each, flow, sub_flow, value


def test_retry_says_that_the_file_has_changed_and_what_a_reload_keeps(shell, ledger):
    path = shell.write(flow(ledger, create("write", 1), value("end", x="{{ steps.write.result.typo }}")))
    assert "--reload" in shell("run", path, "--id", shell.id, status=1).err
    shell.write(flow(ledger, create("write", 1), value("end", x="{{ steps.write.result.id }}")))
    assert "file has changed" in shell("retry", shell.id, status=1).err
    said = shell("retry", shell.id, "--reload", "--dry-run").err
    assert ("Kept as they ended: write." in said, "end: edited" in said) == (True, True)
    assert shell("status", shell.id, "--json").json["status"] == "failed"
    assert "no step 'nope'" in shell("retry", shell.id, "--from", "nope", status=2).err
    assert (shell("retry", shell.id, "--reload").json, called(ledger, "create")) == ({"x": 1}, [1])


def test_only_decides_some_rows_and_the_others_go_on_waiting(shell, ledger):
    path = shell.write(flow(ledger, each("add", "create"), writes="ask"))
    shell("run", path, "--rows", shell.table(*range(1, 7)), "--id", shell.id, status=3)
    for wrong in ("0", "3-1", "x", "9"):
        shell("approve", shell.id, "--only", wrong, status=2)
    left = shell("approve", shell.id, "--only", "1,4-5", "--json", status=3).json["waiting"]
    assert ([wait["rows"] for wait in left], called(ledger, "create")) == ([[[2, 3], [6, 6]]], [1, 4, 5])
    shell("approve", shell.id, "--only", "1", status=2)
    shell("deny", shell.id, "--only", "2", status=3)
    assert "row 2: Denied" in shell("approve", shell.id, status=1).err
    assert called(ledger, "create") == [1, 3, 4, 5, 6]


def test_only_names_the_rows_of_sub_flows_too(shell, ledger):
    shell.write(flow(ledger, create("write", "{{ input.id }}"), writes="ask"), "inner")
    path = shell.write(flow(None, sub_flow("sub", "inner", for_each="{{ rows }}", input="{{ row }}")))
    shell("run", path, "--rows", shell.table(1, 2, 3), "--id", shell.id, status=3)
    shell("approve", shell.id, "--only", "2-3", status=3)
    assert called(ledger, "create") == [2, 3]


def test_resolve_only_resends_the_writes_that_did_not_land(shell, ledger):
    ledger.fault(hold=True, tool="create")
    path = shell.write(flow(ledger, each("add", "create", concurrency=4)))
    killed = shell.spawn("run", path, "--rows", shell.table(1, 2, 3, 4), "--id", shell.id)
    ledger.wait_for(4)
    killed.kill()
    ledger.clear_faults()
    shell("resolve", shell.id, "--skip", "--only", "1", status=2)
    shell("resume", shell.id, status=3)
    shell("resolve", shell.id, "--retry", "--only", "2", status=3)
    done = shell("resolve", shell.id, "--skip", "--only", "1,3-4").json
    assert ((done["succeeded"], done["skipped"]), called(ledger, "create")) == ((1, 3), [1, 2, 2, 3, 4])


@pytest.mark.parametrize("other", [("--limit", "1"), ("-i", "n=2")])
def test_an_id_with_other_rows_or_input_is_refused(shell, ledger, other):
    path = shell.write(flow(ledger, each("add", "create"), call("read", "get", id="{{ input.n }}")))
    same = ("run", path, "--id", shell.id, "-i", "n=1", "--rows", shell.table(1, 2))
    assert shell(*same).json == shell(*same).json
    shell(*same, *other, "--out", "new.json", status=2)
    shell.table(1, 3)
    assert "other rows" in shell(*same, "--out", "new.json", status=2).err
    assert (called(ledger, "create"), (shell.directory / "new.json").exists()) == ([1, 2], False)
