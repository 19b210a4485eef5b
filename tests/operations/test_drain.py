import asyncio
import os
import signal

from chainstay.connections.pause import set_pause
from tests.support.flows import call, called, each, flow, ids
from tests.support.project import until
from tests.support.workers import Deployed

ROWS = int(os.environ.get("CHAINSTAY_TEST_ROLLING_ROWS", 3000))


async def test_a_table_is_written_once_through_a_rolling_restart_on_s3(idle_project, ledger, bucket):
    project = idle_project
    await project.connect(blobs=bucket)

    def deploy(name):
        return Deployed(project, env={"CHAINSTAY_BLOBS": bucket, "CHAINSTAY_HOME": str(project.directory / name)})

    def writes(worker):
        return worker.metric("chainstay_calls_total", tool="create") or 0

    async def written(count):
        while len(ledger.calls("create")) < count:
            assert (await run.view()).record.status == "running"
            await asyncio.sleep(ROWS / 20_000)

    old = [await worker.ready() for worker in (deploy("a"), deploy("b"))]
    run = await project.start(flow(ledger, each("write", "create") | {"concurrency": 64}), rows=ids(ROWS))
    await written(ROWS / 10)
    first, second = sorted(old, key=writes, reverse=True)
    await first.drain()
    so_far = len(ledger.calls("create"))
    assert so_far < ROWS
    new = [deploy("c")]
    await written(so_far + ROWS / 10)
    await second.drain()
    assert len(ledger.calls("create")) < ROWS
    new.append(deploy("d"))

    record = await project.wait(run.id)
    assert (record.status, record.output["succeeded"], record.output["failed"]) == ("completed", ROWS, 0)
    assert called(ledger, "create") == list(range(ROWS))
    for worker in new:
        await (await worker.ready()).drain()


async def test_a_drain_waits_for_a_call_in_flight_but_not_for_a_pause_or_a_rate_limit(idle_project, ledger):
    project, name = idle_project, idle_project.settings.task_queue
    worker = await Deployed(project).ready()

    def on(connection, step, **fields):
        steps = [step | {"connection": connection}]
        return {"connections": {connection: ledger.connection(writes="allow", **fields)}, "steps": steps}

    await set_pause(project.runs.client, f"paused-{name}", "all")
    paused = await project.start(on(f"paused-{name}", each("write", "get")), name="paused", rows=ids(3))
    slowly = on(f"limited-{name}", each("write", "put"), rate_limit={"per_second": 0.01, "burst": 2})
    limited = await project.start(slowly, name="limited", rows=ids(3))
    ledger.fault(hold=True, tool="create")
    held = await project.start(flow(ledger, call("one", "create", id=1), call("two", "create", id=2)))

    async def all_wait():
        step = (await paused.view()).record.steps.get("write")
        return step and "paused" in (step.progress or {}) and ledger.calls("put") and ledger.calls("create")

    await until(all_wait)
    worker.process.send_signal(signal.SIGINT)
    await worker.said("Stopping")
    assert (worker.get("/healthz")[0], worker.get("/readyz")[0]) == (200, 503)
    ledger.clear_faults()
    assert await worker.exit_status() == 0
    assert (called(ledger, "create"), ledger.calls("get")) == ([1], [])
    assert len(ledger.calls("put")) <= 2

    await limited.cancel()
    await set_pause(project.runs.client, f"paused-{name}", None)
    async with project.worker():
        for run, status in ((held, "completed"), (paused, "completed"), (limited, "cancelled")):
            record = await project.wait(run.id)
            assert record.status == status, record.error
    assert (called(ledger, "create"), called(ledger, "get")) == ([1, 2], [0, 1, 2])
