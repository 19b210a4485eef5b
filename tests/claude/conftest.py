from contextlib import ExitStack

import pytest

from tests.support.claude_server import FakeClaude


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
