"""`worker --processes`: several processes that behave as one worker."""

import asyncio
import json
import re
import signal
import socket
from collections import Counter
from itertools import pairwise

import psutil
import pytest

from tests.support.console import Visitor
from tests.support.flows import call, called, create, flow
from tests.support.project import until
from tests.support.servers import free_port, is_running
from tests.support.workers import Deployed


def processes_of(worker):
    children = sorted(psutil.Process(worker.process.pid).children(), key=psutil.Process.create_time)
    return [each for each in children if "spawn_main" in " ".join(each.cmdline())]


class Pair:
    """A worker of two processes."""

    async def start(self, project):
        self.project, self.port = project, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.worker = await Deployed(project, "--processes", 2, "--hooks", self.port).ready()
        self.processes = processes_of(self.worker)
        return self

    def write(self, server, *steps, **connection):
        self.project.write(flow(server, *steps, connection=connection, webhook={"verify": "none"}))

    async def post(self, **body):
        async with Visitor(self.url) as sender:
            return (await sender.http.post("/hooks/flow", json=body)).json()["id"]

    async def until_both_have_called(self, send):
        while len(re.findall(r"^chainstay_calls_total{", await self.metrics(), re.MULTILINE)) < 2:
            await send()

    def is_closed(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) != 0

    async def metrics(self):
        return (await asyncio.to_thread(self.worker.get, "/metrics"))[1]


@pytest.fixture
async def pair(idle_project):
    pair = await Pair().start(idle_project)
    yield pair
    for each in pair.processes:
        if is_running(each.pid):
            each.kill()


async def test_they_share_the_ports_a_connections_concurrency_and_its_429(pair, idle_project, ledger):
    async def send(count=8):
        for run in await asyncio.gather(*(pair.post() for _ in range(count))):
            await idle_project.runs.get(run).result()

    pair.write(ledger, call("a", "slow", seconds=0.1), concurrency=2)
    await pair.until_both_have_called(send)
    await send()
    assert max(each["in_flight"] for each in ledger.calls()) == 2
    assert pair.worker.metric("chainstay_calls_total") == len(ledger.calls())
    lines = (await pair.metrics()).splitlines()
    assert {re.search(r'process="(\d)"', line)[1] for line in lines if line[0] != "#"} == {"1", "2"}
    assert max(Counter(line for line in lines if line[0] == "#").values()) == 1
    assert [pair.worker.get(path) for path in ("/healthz", "/readyz")] == [(200, "ok\n"), (200, "ready\n")]

    ledger.fault(status=429, retry_after=2, times=1)
    first, before = await pair.post(), len(ledger.calls())
    [refusal] = await until(lambda: ledger.events("refused"))
    await until(lambda: pair.worker.metric("chainstay_call_errors_total"))
    await send()
    await idle_project.runs.get(first).result()
    assert min(each["time"] for each in ledger.calls()[before:]) >= refusal["time"] + 2

    await pair.worker.drain()
    assert not any(is_running(each.pid) for each in pair.processes)
    logged = [json.loads(line) for line in pair.worker.log.read_text().splitlines()]
    assert [each.get("process") for each in logged if "is ready" in each["message"]] == [None]
    assert sorted(each["process"] for each in logged if each["message"] == "Stopped.") == [1, 2]


async def test_writes_to_a_stdio_server_go_one_at_a_time_and_its_copies_hold_no_port(pair, idle_project, stdio):
    async def send():
        for run in await asyncio.gather(*(pair.post() for _ in range(6))):
            await idle_project.runs.get(run).result()

    pair.write(stdio, call("a", "slow", seconds=0.15), trust_hints=False, session="shared")
    await pair.until_both_have_called(send)
    await send()
    assert min(later - sooner for sooner, later in pairwise(sorted(each["time"] for each in stdio.calls()))) >= 0.15
    assert [psutil.Process(pid).net_connections() for pid in stdio.pids()] == [[], []]


async def test_processes_that_die_are_replaced_and_give_up_their_places(pair, idle_project, ledger):
    pair.write(ledger, create("a", "{{ input.n }}"), concurrency=1)
    ledger.fault(hold=True, where={"id": 1})
    await pair.post(n=1)
    await until(lambda: ledger.calls())
    pair.processes[1].suspend()
    assert pair.worker.get("/readyz") == (503, "Process 2 does not answer.\n")
    for each in pair.processes:
        each.kill()
    await pair.worker.said("Process 1 was killed by signal 9. Another starts in 1 s")
    assert [pair.worker.get(path)[0] for path in ("/healthz", "/readyz")] == [200, 503]
    await idle_project.runs.get(await pair.post(n=2)).result()  # The request has waited for a process.
    assert called(ledger, "create") == [1, 2]
    await until(lambda: pair.worker.get("/readyz")[0] == 200)
    assert len(processes_of(pair.worker)) == 2
    await pair.worker.drain()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
async def test_a_write_in_flight_is_finished_however_the_parent_ends(pair, idle_project, ledger, number, status):
    pair.write(ledger, create("a", "{{ input.n }}"), concurrency=1)
    ledger.fault(hold=True)
    runs = [await pair.post(n=n) for n in (1, 2)]
    await until(lambda: ledger.calls())
    pair.worker.process.send_signal(number)
    await until(lambda: str(pair.worker.messages()).count("Stopping once") == 2)
    await until(pair.is_closed)
    ledger.clear_faults()
    assert await pair.worker.exit_status() == status
    await until(lambda: not any(is_running(each.pid) for each in pair.processes))
    assert len(ledger.calls()) == 1
    async with idle_project.worker():
        assert [(await idle_project.wait(run)).status for run in runs] == ["completed"] * 2
    assert called(ledger, "create") == [1, 2]


async def test_a_wrong_setting_is_reported_once_with_its_status(idle_project):
    worker = Deployed(idle_project, "--processes", 3, env={"CHAINSTAY_ENCRYPTION_KEY": "short"})
    assert await worker.exit_status() == 2
    assert ["CHAINSTAY_ENCRYPTION_KEY" in each for each in worker.messages()] == [True, False]
