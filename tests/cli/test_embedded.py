import json
import signal
import sys
from urllib.request import ProxyHandler, build_opener


def test_the_demo_survives_its_kill_and_leaves_the_folder_clean(shell):
    before = {*shell.directory.iterdir(), shell.settings.home}
    ended = shell.cli("demo")
    assert ended.returncode == 0, ended.stderr
    assert "Traceback" not in ended.stderr
    summary = json.loads(ended.stdout)
    assert (summary["customers"], summary["invoices"], summary["sent_twice"]) == (40, 40, 0)
    rows = shell("status", summary["run"], "--json").json["steps"]["invoice"]["rows"]
    assert (rows["succeeded"], rows["skipped"]) == (40, 0)
    assert set(shell.directory.iterdir()) == before


def test_ui_holds_the_embedded_server_for_other_commands(shell, monkeypatch):
    monkeypatch.delenv("TEMPORAL_ADDRESS")
    del shell.env["TEMPORAL_ADDRESS"]
    process = shell.spawn("ui", "--json", "--port", 0)
    found = json.loads(process.stdout.readline())
    assert build_opener(ProxyHandler({})).open(found["ui"]).status == 200
    said = shell("runs", "--json")
    assert (said.json, "Temporal is at" in said.err) == ([], False)
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=30) == 0


def test_a_profile_is_used_in_place_of_the_embedded_server(shell, monkeypatch):
    folder = "Library/Application Support" if sys.platform == "darwin" else ".config"
    profile = shell.directory / folder / "temporalio/temporal.toml"
    profile.parent.mkdir(parents=True)
    profile.write_text(f'[profile.default]\naddress = "{shell.address}"\n')
    monkeypatch.delenv("TEMPORAL_ADDRESS")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("HOME", str(shell.directory))
    shell("runs")
    assert not (shell.settings.home / "temporal").exists()


def test_wrong_temporal_settings_are_named(shell, monkeypatch):
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "absent")
    assert "no namespace 'absent'" in shell("status", "any", status=1).err
    monkeypatch.setenv("TEMPORAL_PROFILE", "absent")
    assert "settings cannot be read" in shell("runs", status=2).err
