import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from datetime import timedelta

import psutil
import pytest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client

from chainstay.dev_server.embedded import EmbeddedServer
from chainstay.errors import ChainstayError

COMMAND = """
import pathlib, subprocess, sys
from chainstay.dev_server.embedded import EmbeddedServer
found = EmbeddedServer(pathlib.Path(sys.argv[1]), lambda text: None, port=0).wait()
assert "temporalio" not in sys.modules
child = subprocess.Popen(["cat"], stdout=subprocess.DEVNULL, close_fds=False)
print(found.address, found.pid, flush=True)
child.wait()
"""


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def command(home):
    """Starts a process that uses the server until its input closes, with a child that would outlive it."""
    started = []

    def start():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([sys.executable, "-c", COMMAND, home], start_new_session=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def server_of(process):
    return psutil.Process(int(process.stdout.readline().split()[1]))


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def embedded(home, say=lambda text: None, port=0):
    return EmbeddedServer(home, say, port=port)


async def test_a_fresh_server_is_usable_private_and_keeps_runs_for_30_days(home):
    said = []
    with embedded(home, said.append) as server:
        found = server.wait()
        client = await Client.connect(found.address)
        await client.start_workflow("any", id="first", task_queue="none")
        namespace = await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace="default"))
        assert namespace.config.workflow_execution_retention_ttl.ToTimedelta() == timedelta(days=30)
        assert urllib.request.build_opener(urllib.request.ProxyHandler({})).open(found.ui_url).status == 200
        listeners = [each for each in psutil.Process(found.pid).net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in listeners} == {"127.0.0.1"}
        assert [path for path in [home, *home.rglob("*")] if path.stat().st_mode & 0o077] == []
        assert (home / "temporal" / "temporal.db-wal").exists()
        assert "dynamic config" not in (home / "temporal" / "server.log").read_text().lower()
        assert server.wait() == found
        assert said == []
        server.announce()
    assert len(said) == 1
    assert found.address in said[0]
    with embedded(home) as following:
        assert following.wait() == found


def test_the_wanted_port_is_used_when_free_and_explained_when_taken(home):
    said = []
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        with embedded(home / "a", said.append, port) as server:
            assert server.wait().address != f"127.0.0.1:{port}"
            server.announce()
    assert f"TEMPORAL_ADDRESS=127.0.0.1:{port}" in said[1]
    with embedded(home / "b", port=port) as server:
        assert server.wait().address == f"127.0.0.1:{port}"


def test_racing_commands_share_one_server_that_ends_when_the_last_is_killed(command):
    first, second, last = commands = [command() for _ in range(3)]
    [server] = {server_of(each) for each in commands}
    keeper = server.parent()
    family = [keeper, *keeper.children()]
    os.killpg(first.pid, signal.SIGINT)
    second.kill()
    assert first.stdout.read() == second.stdout.read() == ""
    time.sleep(4)
    assert not gone(server)
    last.kill()
    until(lambda: all(map(gone, family)))


@pytest.mark.parametrize("victim", ["server", "keeper"])
async def test_a_kill_brings_the_server_back_on_its_port_with_its_runs(home, victim):
    with embedded(home) as server:
        before = server.wait()
        client = await Client.connect(before.address)
        handle = await client.start_workflow("any", id="survivor", task_queue="none")
        process = psutil.Process(before.pid)
        (process if victim == "server" else process.parent()).kill()
        until(lambda: server.wait().pid != before.pid)
        assert gone(process)
        assert server.wait()[:2] == before[:2]
        assert (await handle.describe()).run_id == handle.result_run_id


def test_killing_the_keeper_along_with_every_command_leaves_no_orphan(command):
    user = command()
    server = server_of(user)
    keeper = server.parent()
    user.kill()
    keeper.kill()
    until(lambda: gone(server))


def test_a_database_whose_creation_was_cut_short_is_made_again(home):
    (home / "temporal").mkdir(parents=True)
    (home / "temporal" / "creating").touch()
    (home / "temporal" / "temporal.db").touch()
    with embedded(home) as server:
        assert psutil.pid_exists(server.wait().pid)


def test_a_damaged_database_is_reported_and_left_alone(home):
    database = home / "temporal" / "temporal.db"
    database.parent.mkdir(parents=True)
    database.write_text("damaged " * 1000)
    with embedded(home) as server, pytest.raises(ChainstayError, match=r"did not start.*not a database.*server\.log"):
        server.wait()
    assert database.read_text() == "damaged " * 1000


def test_a_home_that_cannot_be_made_names_the_setting(home):
    home.touch()
    with pytest.raises(ChainstayError, match="CHAINSTAY_HOME"):
        embedded(home).start()
