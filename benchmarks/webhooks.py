"""How soon a webhook is accepted, and that deliveries make one write each although a worker is killed."""

import asyncio
import random
import time
from collections import Counter
from statistics import quantiles

import aiohttp

from benchmarks.stage import print_table, step
from chainstay.json_values import dumps
from tests.support.flows import called, create, flow
from tests.support.senders import SECRET, signed
from tests.support.servers import Ledger, free_port
from tests.support.workers import Deployed

WEBHOOK = {"verify": "standard", "secret": SECRET}
RATE, SECONDS, TARGET_MS = 20, 30, 100
DELIVERIES, COPIES, SENDERS = 1000, 3, 12


async def run(stage, rounds, only):
    await stage.project.connect()
    async with aiohttp.ClientSession() as http:
        if only in "acceptance":
            await acceptance(stage.project, http)
        if only in "kill":
            with Ledger(stage.project.directory) as ledger:
                await kill(stage.project, http, ledger)


async def start_worker(project):
    worker = await Deployed(project, "--hooks", port := free_port()).ready()
    worker.url = f"http://127.0.0.1:{port}"
    return worker


async def post(http, worker, name, number):
    """The run's id, or None if the delivery should be sent again."""
    content = dumps({"n": number, "text": "x" * 2000})
    headers = {"Content-Type": "application/json", **signed("standard", content, id=f"msg_{number}")}
    try:
        async with http.post(f"{worker.url}/hooks/{name}", data=content, headers=headers) as answer:
            assert answer.status in (202, 503), await answer.text()
            return (await answer.json()).get("id")
    except aiohttp.ClientError:
        return None


async def acceptance(project, http):
    """The worker that answers also makes each run's write. A request counts from when it was due."""
    project.write({"webhook": WEBHOOK, "steps": [step("write", "stateless", "write", "n{{ input.n }}")]}, "quick")
    worker = await start_worker(project)
    await project.runs.get(await post(http, worker, "quick", -1)).result()
    began = time.perf_counter()

    async def send(number):
        due = began + number / RATE
        await asyncio.sleep(due - time.perf_counter())
        return await post(http, worker, "quick", number), 1000 * (time.perf_counter() - due)

    ids, times = zip(*await asyncio.gather(*map(send, range(RATE * SECONDS))), strict=True)
    for run_id in ids:
        await project.runs.get(run_id).result()
    await worker.drain()
    cuts = quantiles(times, n=100)
    verdict = f"{cuts[94]:.0f} ({'meets' if cuts[94] < TARGET_MS else 'MISSES'} {TARGET_MS})"
    print_table(
        ("Accepting a webhook", "Median ms", "95th percentile", "Slowest"),
        (f"{len(times)} at {RATE} a second", f"{cuts[49]:.0f}", verdict, f"{max(times):.0f}"),
    )


async def kill(project, http, ledger):
    """A write that the killed worker had entered is in doubt, so the step has a `confirm` to settle it."""
    confirm = {"tool": "was_created", "arguments": {"id": "{{ input.n }}"}, "found": "result.exists"}
    project.write(flow(ledger, create("write", "{{ input.n }}", confirm=confirm), webhook=WEBHOOK), "once")
    workers, chance = [await start_worker(project) for _ in range(2)], random.Random(1)
    # Most copies of a delivery race each other, and some come long after the first.
    order = sorted(
        (number + chance.choice((3, 3, 300)) * chance.random(), number)
        for number in range(DELIVERIES)
        for _ in range(COPIES)
    )
    queue, answers, unanswered = enumerate(order), set(), Counter()
    began = time.perf_counter()

    async def sender():
        for sent, (_, number) in queue:
            if sent == len(order) // 2:
                ledger.fault(tool="create", hold=True)  # So that the worker dies with writes in flight.
                await asyncio.sleep(1)
                workers[0].process.kill()
                ledger.clear_faults()
            while not (run_id := await post(http, worker := chance.choice(workers), "once", number)):
                unanswered[worker] += 1
            answers.add((number, run_id))

    await asyncio.gather(*(sender() for _ in range(SENDERS)))
    for _, run_id in answers:
        assert (await project.runs.get(run_id).wait()).record.status == "completed", run_id
    writes = called(ledger, "create")
    print_table(
        ("Deliveries", "Requests answered", "Runs", "Writes", "Writes that `confirm` looked up", "Seconds"),
        (
            *(DELIVERIES, len(order), len(answers), len(writes)),
            *(len(set(called(ledger, "was_created"))), f"{time.perf_counter() - began:.0f}"),
        ),
    )
    assert unanswered[workers[0]] and (len(answers), writes) == (DELIVERIES, list(range(DELIVERIES)))
    await workers[1].drain()
