from functools import partial

import pytest
import pytest_asyncio

from chainstay.clients.sql.client import DuckDB
from tests.support import sql


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def database():
    client = DuckDB()
    yield client
    await client.close()


@pytest.fixture
def select(database):
    return partial(sql.select, database)
