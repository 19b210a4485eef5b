import pytest

from tests.support.browser import chromium
from tests.support.console import Visitor, console  # noqa: F401


@pytest.fixture
async def stranger(console):  # noqa: F811
    """Someone with no token."""
    async with Visitor(console.url) as visitor:
        yield visitor


@pytest.fixture
async def visit():
    async with chromium() as opener:
        yield opener
