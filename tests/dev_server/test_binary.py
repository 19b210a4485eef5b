import os
import socket
import subprocess
import sys

from chainstay.dev_server.binary import temporal_binary

COMMAND = "from chainstay.dev_server.binary import temporal_binary; print(temporal_binary(print))"


def find(cache, **variables):
    environment = {**os.environ, "PATH": str(cache / "nothing"), "CHAINSTAY_CACHE": str(cache), **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, "-c", COMMAND], env=environment, **pipes)


def test_path_comes_before_the_cache(tmp_path, monkeypatch):
    cached, on_path = tmp_path / "chainstay" / "bin" / "temporal", tmp_path / "temporal"
    cached.parent.mkdir(parents=True)
    cached.touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("CHAINSTAY_CACHE", raising=False)
    assert temporal_binary(print) == cached
    on_path.touch(0o755)
    assert temporal_binary(print) == on_path


def test_racing_commands_install_it_once(tmp_path):
    outputs = [each.communicate()[0] for each in [find(tmp_path), find(tmp_path)]]
    binary = tmp_path / "bin" / "temporal"
    assert [output.splitlines()[-1] for output in outputs] == [str(binary)] * 2
    assert "".join(outputs).count("Installing") == 1
    assert subprocess.check_output([binary, "--version"], text=True).startswith("temporal version")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bin", "install.lock"]
    binary.unlink()


def test_offline_it_says_what_to_do_instead(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        output = find(tmp_path, HTTPS_PROXY=proxy, https_proxy=proxy, NO_PROXY="", no_proxy="").communicate()[0]
    assert "Could not install Temporal from conda-forge" in output
    assert "TEMPORAL_ADDRESS" in output
    assert not (tmp_path / "bin" / "temporal").exists()
