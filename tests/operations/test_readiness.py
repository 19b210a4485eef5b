"""`/readyz` says whether work can be done."""

import asyncio
import errno
import os
import shutil

import pytest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from chainstay.operations.readiness import Readiness
from chainstay.storage.blobs import Blobs
from tests.support.delay import delaying_proxy
from tests.support.flows import call, called, each, flow, ids
from tests.support.project import until
from tests.support.workers import Deployed


async def answers(worker, status, text=""):
    async def does():
        found = await asyncio.to_thread(worker.get, "/readyz")
        return found[0] == status and text in found[1]

    await until(does, 20)


def readiness_of(project, client=None, blobs=None):
    return Readiness(client or project.runs.client, blobs or project.runs.runtime.blobs, project.settings.task_queue)


async def test_a_store_that_is_gone_empty_or_older_is_not_ready_until_it_is_back(idle_project, tmp_path):
    store, newest, older = (tmp_path / name for name in ("store", "newest", "older"))
    worker = await Deployed(idle_project, env={"CHAINSTAY_BLOBS": str(store)}).ready()
    await answers(worker, 200)
    shutil.copytree(store, older)
    await answers(worker, 200)

    store.rename(newest)
    await worker.said("The worker is not ready. .*its folder is gone")  # With nobody asking.
    await answers(worker, 503, "its folder is gone")
    store.mkdir()
    await answers(worker, 503, "older or empty")
    older.replace(store)
    for _ in range(3):
        assert worker.get("/readyz")[0] == 503

    shutil.rmtree(store)
    newest.rename(store)
    await answers(worker, 200)
    await worker.said("The blob store is in order again")
    await worker.drain()
    assert not list((store / "workers").iterdir())


async def test_a_worker_takes_no_work_from_a_replaced_store(idle_project, ledger):
    project = idle_project
    store, newest = project.settings.home / "blobs", project.directory / "newest"
    worker = await Deployed(project).ready()
    await project.run(flow(ledger, call("a", "create", id=1) | {"once": "k"}))
    await answers(worker, 200)
    store.rename(newest)
    store.mkdir()
    await answers(worker, 503, "older or empty")
    await worker.said("takes no work")
    client, queue = project.runs.client, project.settings.task_queue
    run = await client.start_workflow("flow", {}, id=f"{queue}-again", task_queue=queue)
    for _ in range(20):
        await answers(worker, 503, "older or empty")
    assert (await run.describe()).history_length == 2  # Its start, and a task that nobody has taken.

    shutil.rmtree(store)
    newest.rename(store)
    assert ((await project.wait(run.id)).status, called(ledger, "create")) == ("completed", [1])
    await worker.drain()


async def test_a_bucket_that_was_emptied_is_not_ready(idle_project, bucket):
    blobs = Blobs.of(idle_project.settings.model_copy(update={"blobs": bucket}))
    readiness = readiness_of(idle_project, blobs=blobs)
    assert await readiness.problems() == []
    await blobs.delete(*await until(lambda: blobs.keys("workers")))
    assert "older or empty" in (await until(readiness.problems))[0]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EDQUOT])
async def test_a_disk_that_takes_no_writes_is_not_ready(idle_project, monkeypatch, caplog, code):
    def refuse(_):
        raise OSError(code, os.strerror(code))

    readiness = readiness_of(idle_project)
    assert await readiness.problems() == []
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", refuse)
        assert os.strerror(code) in (await until(readiness.problems))[0]
        await readiness.problems()
    assert caplog.text.count("The worker is not ready") == 1
    assert await readiness.problems() == []


async def test_a_key_that_may_only_use_its_namespace_is_ready_until_it_is_revoked(idle_project, monkeypatch):
    service, allowed = idle_project.runs.client.service_client, {"default"}
    send = service._rpc_call

    async def authorize(rpc, req, *rest, **options):
        if getattr(req, "namespace", None) not in allowed:
            raise RPCError("Request unauthorized.", RPCStatusCode.PERMISSION_DENIED, b"")
        return await send(rpc, req, *rest, **options)

    monkeypatch.setattr(service, "_rpc_call", authorize)
    readiness = readiness_of(idle_project)
    assert await readiness.problems() == []
    allowed.clear()
    assert "unauthorized" in (await until(readiness.problems))[0]


@pytest.mark.parametrize(("lost", "ready"), [(1, True), (2, False)])
async def test_one_request_that_is_lost_with_its_connection_is_no_outage(idle_project, monkeypatch, lost, ready):
    service, failures = idle_project.runs.client.service_client, [RPCStatusCode.CANCELLED] * lost
    send = service._rpc_call

    async def renewing(*request, **options):
        if failures:
            raise RPCError("operation was canceled", failures.pop(), b"")
        return await send(*request, **options)

    monkeypatch.setattr(service, "_rpc_call", renewing)
    assert (await readiness_of(idle_project)._ask_temporal() is None) == ready


async def test_a_namespace_that_does_not_exist_is_not_ready(idle_project):
    client = await Client.connect(idle_project.address, namespace="deleted")
    assert "deleted" in (await until(readiness_of(idle_project, client).problems, 10))[0]


async def test_rate_limited_writes_go_out_through_a_slow_temporal(idle_project, temporal, ledger):
    limited = flow(ledger, each("save", "create"), connection={"rate_limit": {"per_second": 5}})
    async with delaying_proxy(temporal.port) as proxy:
        await Deployed(idle_project, env={"TEMPORAL_ADDRESS": proxy.address}).ready()
        proxy.round_trip = 2.2
        record = await asyncio.wait_for(idle_project.run(limited, rows=ids(40)), 120)
    assert (record.status, called(ledger, "create")) == ("completed", list(range(40)))


async def test_writes_go_out_through_a_slow_temporal_until_it_is_too_slow(idle_project, temporal, ledger):
    async with delaying_proxy(temporal.port) as proxy:
        worker = await Deployed(idle_project, env={"TEMPORAL_ADDRESS": proxy.address}).ready()
        proxy.round_trip = 2.2
        steps = [call("one", "create", id=100), each("save", "create", concurrency=2), call("two", "create", id=101)]
        record = await asyncio.wait_for(idle_project.run(flow(ledger, *steps), rows=ids(100)), 90)
        assert (record.status, called(ledger, "create")) == ("completed", list(range(102)))
        assert not [message for message in worker.messages() if "held" in message or "not ready" in message]
        await answers(worker, 200)

        proxy.round_trip = 10
        await answers(worker, 503, "Temporal does not answer")
        await worker.said("The worker is not ready. Temporal does not answer")
        proxy.round_trip = 0
        await answers(worker, 200)
