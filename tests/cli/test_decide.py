import csv
import getpass
import re
import shlex
import signal
import time

from tests.support.flows import call, called, each, flow, value
from tests.support.oauth_server import OAuthServer, visit


def approval(step, **fields):
    return {"id": step, "type": "approval", "message": f"{step}?", **fields}


def printed(said, name):
    """The arguments of a command that was printed for the user to run."""
    return shlex.split(re.search(rf"chainstay ({name} .*)", said.err)[1], comments=True)


def test_the_printed_command_approves_what_was_listed_and_nothing_later(shell, ledger, monkeypatch):
    shell.connections({"acme": ledger.connection()})
    path = shell.write({"steps": [each("make", "create"), call("last", "create", id=99)]})
    waiting = shell("run", path, "--rows", shell.table(*range(8)), "--id", shell.id, status=3)
    shell(*printed(waiting, "audit"))
    assert len(list(csv.DictReader((shell.directory / "waiting.csv").open()))) == 8
    assert ledger.calls() == []
    monkeypatch.chdir(shell.flows)  # The run finds its connections file all the same.
    said = shell(*printed(waiting, "approve"), status=3)
    assert "last needs approval" in said.err
    assert "make needs approval" not in said.err
    assert "nothing changed" in shell(*printed(waiting, "approve"), status=2).err
    record = shell("deny", shell.id, "--reason", "not today", "--json", status=1).json
    assert record["error"]["message"].endswith(f"Denied by {getpass.getuser()}: not today")
    assert "nothing changed" in shell("approve", shell.id, status=2).err
    assert called(ledger, "create") == list(range(8))


def test_a_decision_takes_the_oldest_wait_the_named_one_or_all(shell):
    path = shell.write({"steps": [approval(name, needs=[]) for name in "abcd"]})
    waits = shell("run", path, "--id", shell.id, "--json", status=3).json["waiting"]
    assert shell("approve", shell.id, "--json", status=3).json["waiting"] == waits[1:]
    assert shell("approve", shell.id, "--request", waits[2]["id"], "--json", status=3).json["waiting"] == waits[1::2]
    assert shell("approve", shell.id, "--all").json["approved"] is True


def test_a_deadline_that_passed_without_a_worker_comes_before_the_approval(shell):
    shell("run", shell.write({"steps": [approval("a", deadline=1.5)]}), "--id", shell.id, status=3)
    time.sleep(2.5)
    said = shell("approve", shell.id, "--json", status=1)
    assert "nothing changed" in said.err
    assert said.json["error"]["code"] == "denied"


def test_an_answer_is_held_to_the_question(shell, ledger):
    said = shell("run", shell.write(flow(ledger, call("q", "ask"))), "--id", shell.id, status=3)
    assert '"region": <eu | us>' in said.err
    assert "does not fit" in shell("answer", shell.id, "--value", '{"region": "mars"}', status=2).err
    assert '"eu"' in shell("answer", shell.id, "--value", '{"region": "eu"}').out


def test_cancel_ends_a_waiting_run(shell):
    shell("run", shell.write({"steps": [approval("a"), value("v")]}), "--id", shell.id, status=3)
    assert shell("cancel", shell.id, "--json", status=1).json["status"] == "cancelled"
    assert "nothing changed" in shell("cancel", shell.id, status=2).err


def test_retry_resends_an_unknown_write_only_when_told_and_warns(shell, ledger):
    ledger.fault(tool="create", status=502, ran=True, times=1)
    shell("run", shell.write(flow(ledger, call("make", "create", id=1))), "--id", shell.id, status=1)
    assert "Not sent again: 1 write" in shell("retry", shell.id, status=1).err
    assert called(ledger, "create") == [1]
    assert "can duplicate" in shell("retry", shell.id, "--unknown").err
    assert called(ledger, "create") == [1, 1]


def test_a_run_waits_for_a_login_and_resume_goes_on_after_it(shell, monkeypatch):
    monkeypatch.setattr("webbrowser.open", visit)
    with OAuthServer() as server:
        connections = {"acme": {"url": server.url, "oauth": True, "writes": "allow"}}
        path = shell.write({"connections": connections, "steps": [call("make", "create", id=1)]})
        shell("run", path, "--id", shell.id, status=3)
        said = shell("resume", shell.id, status=3)
        assert "`chainstay login acme`" in said.err
        shell("login", "acme")
        shell(*printed(said, "resume"))
        assert len(server.calls) == 1


def test_ctrl_c_lets_the_call_finish_and_a_second_quits_at_once(shell, ledger):
    ledger.fault(tool="create", hold=True)
    path = shell.write(flow(ledger, *(call(f"make{n}", "create", id=n) for n in (1, 2, 3))))

    def interrupted(calls, *arguments):
        process = shell.spawn(*arguments)
        ledger.wait_for(calls, "create")
        process.send_signal(signal.SIGINT)
        assert any(f"chainstay resume {shell.id}" in line for line in process.stderr)
        return process

    process = interrupted(1, "run", path, "--id", shell.id)
    ledger.clear_faults()
    assert (*process.communicate(timeout=60), process.returncode) == ("", "", 130)
    ledger.fault(tool="create", hold=True)
    process = interrupted(2, "resume", shell.id)
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=60) == 130
    ledger.clear_faults()
    assert "make2 may or may not have written" in shell("resume", shell.id, status=3).err
    assert "can duplicate" in shell("resolve", shell.id, "--retry").err
    assert called(ledger, "create") == [1, 2, 2, 3]


def test_a_deployed_run_is_signalled_and_left_to_the_workers(shell):
    shell.write({"inputs": {"n": {"type": "integer"}}, "steps": [approval("a"), value("v", n="{{ input.n }}")]})
    assert "expected an integer" in shell("start", "flow", "-i", "n=x", status=2).err
    assert "No worker is polling" in shell("start", "flow", "-i", "n=4", "--id", shell.id).err
    shell.spawn_worker()
    assert "a needs approval" in shell("watch", shell.id, status=3).err
    assert "There is no flow 'flwo'" in shell("start", "flwo", status=2).err
    assert shell("start", "flow", "-i", "n=5", "--yes", "--wait").json == {"n": 5}
    assert shell("approve", shell.id).out == ""
    assert shell("resume", shell.id, "--wait").json == {"n": 4}


def test_a_decision_that_no_worker_has_seen_is_not_asked_for_again(shell):
    shell.write({"steps": [approval("a")]})
    worker = shell.spawn_worker()
    shell("start", "flow", "--id", shell.id, "--wait", status=3)
    worker.terminate()
    worker.wait()
    shell("approve", shell.id)
    assert "nothing changed" in shell("deny", shell.id, status=2).err
    assert shell("status", shell.id, "--json").json["waiting"] == []
