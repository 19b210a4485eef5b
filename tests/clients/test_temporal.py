import pytest
from temporalio.client import Client
from temporalio.service import RPCError

from chainstay.clients.temporal import describe
from chainstay.connections.pause import read_pause


@pytest.mark.parametrize("look", [describe, read_pause])
async def test_a_namespace_that_is_not_found_does_not_say_that_a_run_or_a_pause_is_gone(temporal, look):
    assert await look(await Client.connect(temporal.address), "unknown") is None
    with pytest.raises(RPCError):
        await look(await Client.connect(temporal.address, namespace="absent"), "unknown")
