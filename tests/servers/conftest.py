import pytest

from tests.support.servers import Ledger


@pytest.fixture(scope="package")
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
