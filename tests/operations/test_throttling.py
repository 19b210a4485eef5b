"""A namespace that is held to a few requests a second."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.service import RetryConfig, RPCError, RPCStatusCode

from chainstay.clients.throttling import is_throttled
from chainstay.runs.control import Runs
from chainstay.worker import ChainstayPlugin, connect
from tests.support.flows import call, called, each, flow, ids, value
from tests.support.temporal import Temporal

NO_RETRIES = RetryConfig(max_retries=1)
"""So that the SDK gives up at once, as it otherwise does after ten seconds."""


@pytest.fixture(scope="module")
def temporal(tmp_path_factory):
    with Temporal(tmp_path_factory.mktemp("temporal"), {"frontend.namespaceRPS": 10}) as server:
        yield server


@asynccontextmanager
async def crowded(address, seconds):
    """Another client uses up the namespace's requests for this long."""
    service, refused = (await Client.connect(address)).workflow_service, []
    request = DescribeWorkflowExecutionRequest(namespace="default", execution={"workflow_id": "none"})

    async def ask():
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    try:
                        await service.describe_workflow_execution(request)
                    except RPCError as error:
                        refused.append(is_throttled(error))
                    await asyncio.sleep(0.005)

    asking = asyncio.create_task(ask())
    await asyncio.sleep(0.5)
    yield
    await asking
    assert any(refused)


async def test_run_outlasts_throttling_and_writes_each_row_once(idle_project, ledger):
    project = idle_project
    path = project.write(flow(ledger, call("first", "create", id=100), each("save", "create")))
    (project.directory / "rows.csv").write_text("id\n" + "".join(f"{row['id']}\n" for row in ids(50)))
    async with crowded(project.address, 20):
        done = await asyncio.to_thread(project.cli, "run", path, "--rows", "rows.csv")
    assert done.returncode == 0, done.stderr
    assert called(ledger, "create") == [*range(50), 100]


async def test_a_commands_requests_wait_their_turn(project, monkeypatch, caplog):
    project.write(flow(None, value("say", word="hello")))
    runs = Runs(await connect(ChainstayPlugin(project.settings), project.address, retry_config=NO_RETRIES))
    async with crowded(project.address, 3):
        run = await runs.start("flow", id=project.settings.task_queue)
        for _ in range(5):
            assert await run.exists()
    assert (run.started, await run.result()) == (True, {"word": "hello"})
    assert "Temporal is throttling requests" in caplog.text


async def test_a_hosts_own_client_follows_a_run_through_throttling(project):
    run = await project.start(flow(None, {"id": "rest", "type": "wait", "duration": "1s"}, value("say", word="hello")))
    client = await Client.connect(project.address, plugins=[ChainstayPlugin(project.settings)], retry_config=NO_RETRIES)
    async with crowded(project.address, 3):
        handle = Runs(client).get(run.id)
        view, output = await asyncio.gather(handle.wait(), handle.result())
    assert (view.record.status, output) == ("completed", {"word": "hello"})


async def test_a_request_that_is_too_large_is_not_taken_for_throttling(idle_project):
    client = await connect(ChainstayPlugin(idle_project.settings), idle_project.address)
    with pytest.raises(RPCError) as raised:
        await asyncio.wait_for(client.get_workflow_handle("x" * 5_000_000).describe(), 30)
    assert raised.value.status == RPCStatusCode.RESOURCE_EXHAUSTED
