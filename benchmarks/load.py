"""A deployed worker under load: a backlog of runs, and large results beside another run's writes."""

import asyncio
import os
import time
from itertools import pairwise
from timeit import timeit

import psutil
from temporalio.api.enums.v1 import EventType

from benchmarks.stage import print_table
from chainstay.secrets.redaction import Redactor
from tests.support.flows import call, each, flow, ids
from tests.support.project import until
from tests.support.servers import Ledger

BACKLOG = int(os.environ.get("BENCH_BACKLOG", "5000"))
SMALL_BACKLOG = 200
RESULTS, OBJECTS = int(os.environ.get("BENCH_RESULTS", "8")), 250_000
"""Each reply is then 15 MB."""
_TIMEOUTS = (EventType.EVENT_TYPE_WORKFLOW_TASK_TIMED_OUT, EventType.EVENT_TYPE_ACTIVITY_TASK_TIMED_OUT)


async def in_groups(work, items):
    return [each for at in range(0, len(items), 20) for each in await asyncio.gather(*map(work, items[at : at + 20]))]


async def drain(project, server, size):
    """Runs a second, the worker's processor milliseconds for each, its peak MB, and the timeouts in 200 histories."""
    client, before = project.runs.client, len(server.calls("create"))
    project.write(flow(server, call("write", "create", id="{{ input }}")), "backlog")
    queue, prefix = project.settings.task_queue, f"backlog-{time.time_ns()}"
    handles = await in_groups(
        lambda number: client.start_workflow("backlog", number, id=f"{prefix}-{number}", task_queue=queue), range(size)
    )
    worker = project.spawn_worker()
    await in_groups(lambda handle: handle.result(), handles)
    ended, process = time.time(), psutil.Process(worker.pid)
    used, memory = sum(process.cpu_times()[:2]), process.memory_info().rss
    worker.terminate()
    worker.wait()
    calls = server.calls("create")[before:]
    assert sorted(each["arguments"]["id"] for each in calls) == list(range(size))
    histories = await in_groups(lambda handle: handle.fetch_history(), handles[:: size // SMALL_BACKLOG])
    timeouts = sum(event.event_type in _TIMEOUTS for history in histories for event in history.events)
    return size / (ended - calls[0]["time"]), 1000 * used / size, memory / 2**20, timeouts


async def backlogs(project, only):
    lines = [("Backlog of one-write runs", "Runs", "Runs/s", "Worker's ms a run", "Worker's MB", "Timeouts in 200")]
    for name in ("stateless", "handshake"):
        if only in f"backlog {name}":
            with Ledger(project.directory, handshake=name == "handshake") as server:
                small, large = [await drain(project, server, size) for size in (SMALL_BACKLOG, BACKLOG)]
            verdict = "meets" if large[0] >= 0.9 * small[0] else "MISSES"
            lines.append((name, SMALL_BACKLOG, *(f"{each:.0f}" for each in small)))
            lines.append((name, BACKLOG, f"{large[0]:.0f} ({verdict} 0.9x)", *(f"{each:.0f}" for each in large[1:])))
    print_table(*lines)


async def beside_writes(project, writes, large):
    """Seconds for the large results, the longest gap between the other run's writes, its doubts, and the peak MB."""
    worker, before, peak = project.spawn_worker(), len(writes.calls("slow_create")), 0
    step = each("write", "slow_create", concurrency=2, continue_on_error=True, timeout=5)
    step["arguments"]["seconds"] = 0.1
    table = await project.start(flow(writes, step), name="writes", rows=ids(20_000))
    await until(lambda: len(writes.calls("slow_create")) > before)
    began = time.time()
    ending = asyncio.ensure_future(large())
    while not ending.done():
        peak = max(peak, psutil.Process(worker.pid).memory_info().rss)
        await asyncio.sleep(0.05)
    ended = time.time()
    await ending
    lines = await project.audit(table.id)
    doubts = sum(bool(line.get("error")) for line in lines)
    await table.cancel()
    worker.terminate()
    await asyncio.to_thread(worker.wait)
    times = [began, *(each["time"] for each in writes.calls("slow_create") if began < each["time"] < ended), ended]
    return ended - began, max(later - earlier for earlier, later in pairwise(sorted(times))), doubts, peak / 2**20


async def large_results(project, only):
    with Ledger(project.directory) as writes:
        fetch = call("fetch", "many", count=OBJECTS) | {"connection": "stateless"}
        count = {"id": "count", "type": "set", "values": {"items": "{{ steps.fetch.result.items | length }}"}}
        project.write(flow(None, fetch, count), "single")
        project.write(flow(None, fetch | {"for_each": "{{ rows }}"}, output="done"), "table")

        async def runs():
            handles = [await project.runs.start("single") for _ in range(RESULTS)]
            await asyncio.gather(*(handle.result() for handle in handles))

        async def rows():
            await (await project.runs.start("table", rows=ids(RESULTS))).result()

        lines = [(f"{RESULTS} results of 15 MB", "Seconds", "Longest gap in other writes", "In doubt", "Peak MB")]
        for name, large in {"as runs": runs, "as rows": rows}.items():
            if only in f"large results {name}":
                seconds, gap, doubts, peak = await beside_writes(project, writes, large)
                verdict = "meets" if gap < 2 else "MISSES"
                lines.append((name, f"{seconds:.1f}", f"{gap:.1f} s ({verdict} 2)", doubts, f"{peak:.0f}"))
    print_table(*lines)


def redaction(only):
    """What one streamed chunk costs when each row has brought a token of its own."""
    lines, secrets, known = [("Tokens", "Microseconds to redact a chunk")], Redactor(), 0
    chunk = "A piece of a streamed reply, some fifty characters."
    for tokens in (10, 1000, 10_000) if only in "tokens" else ():
        for _ in range(tokens - known):
            secrets.keep(f"sk-live-{os.urandom(16).hex()}")
        known = tokens
        seconds = timeit(lambda: secrets.unfinished(secrets.redact(chunk)), number=1000, timer=time.process_time)
        lines.append((tokens, f"{1000 * seconds:.0f}"))
    print_table(*lines)


async def run(stage, rounds, only):
    await stage.project.connect()
    await backlogs(stage.project, only)
    await large_results(stage.project, only)
    redaction(only)
