"""Fixtures for tests of the MCP pool. Import the ones that a test module needs."""

import asyncio
from contextlib import ExitStack

import pytest

from chainstay.clients.mcp.pool import Pool
from tests.support.servers import Ledger

KINDS = {
    "stdio": ("stdio", True),
    "stdio-stateless": ("stdio", False),
    "http": ("streamable_http", True),
    "http-stateless": ("streamable_http", False),
    "sse": ("sse", True),
}


@pytest.fixture
async def pool(tmp_path):
    secrets = []
    pool = Pool(tmp_path / "home", lambda server, secret: secrets.append(secret))
    pool.secrets = secrets
    yield pool
    await pool.close()


@pytest.fixture
def start(tmp_path):
    """Starts a ledger server of one of the KINDS."""
    with ExitStack() as stack:

        def start(kind, **options):
            transport, handshake = KINDS[kind]
            return stack.enter_context(Ledger(tmp_path, transport, handshake=handshake, **options))

        yield start


async def eventually(check, seconds=30):
    async with asyncio.timeout(seconds):
        while not check():
            await asyncio.sleep(0.02)
