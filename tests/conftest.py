import os
import signal
from contextlib import ExitStack

import pytest

from tests.support.claude_server import FakeClaude
from tests.support.project import Project
from tests.support.servers import Ledger
from tests.support.temporal import Temporal
from tests.support.web import echo_server


def pytest_configure():
    """No test may reach the real Claude API, a real Temporal or the user's own state."""
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "TEMPORAL_", "CHAINSTAY_")) and not name.startswith(_KEPT):
            del os.environ[name]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Started in the background, children would ignore Ctrl-C.
    os.environ |= {"ANTHROPIC_API_KEY": "made-up-key", "ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}


_KEPT = ("CHAINSTAY_CACHE", "CHAINSTAY_TEST_")


@pytest.fixture(scope="session")
def temporal(tmp_path_factory):
    with Temporal(tmp_path_factory.mktemp("temporal")) as server:
        yield server


@pytest.fixture
async def idle_project(tmp_path, temporal):
    """A project with a client and no worker."""
    project = Project(tmp_path, temporal.address)
    await project.connect()
    yield project
    project.close()


@pytest.fixture
async def project(idle_project):
    async with idle_project.worker():
        yield idle_project


@pytest.fixture(scope="session")
def _shared_ledger(tmp_path_factory):
    with Ledger(tmp_path_factory.mktemp("ledger")) as server:
        yield server


@pytest.fixture
def ledger(_shared_ledger):
    """A stateless HTTP server with an empty ledger. Tests share its process, which takes a second to start."""
    server = _shared_ledger
    if server.process.poll() is not None:
        server.start()
    server.clear_faults()
    (server.directory / "ledger.jsonl").write_text("")
    yield server
    server.clear_faults()


@pytest.fixture
def web():
    with echo_server() as server:
        yield server


@pytest.fixture
def claude(monkeypatch):
    """`claude(script)` starts a stand-in and makes it the default account. No request may break the API's rules."""
    started = []
    with ExitStack() as stack:

        def start(script, **options):
            server = stack.enter_context(FakeClaude(script, **options))
            monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
            monkeypatch.setenv("ANTHROPIC_API_KEY", server.api_key)
            started.append(server)
            return server

        yield start
    assert [why for server in started for why in server.rejections if "MCP server" not in why] == []


@pytest.fixture(scope="session")
def _shared_stateful(tmp_path_factory):
    with Ledger(tmp_path_factory.mktemp("stateful"), handshake=True) as server:
        yield server


@pytest.fixture
def stateful(_shared_stateful):
    """A handshake-era HTTP server with an empty ledger. Its tool `count` counts the calls of each session."""
    (_shared_stateful.directory / "ledger.jsonl").write_text("")
    yield _shared_stateful
    _shared_stateful.clear_faults()


@pytest.fixture
def stdio(tmp_path):
    with Ledger(tmp_path, "stdio", handshake=True) as server:
        yield server
