"""Every node type, as a single step and over 10,000 rows, through each interface, on each store, at two speeds.

    python -m benchmarks nodes --only agent --among folder,worker,rows,instant --size 0.1

`--among` takes any of: folder, s3; run, worker, api; single, rows; instant, slow.
"""

import asyncio
import json
import math
import os
import time
from contextlib import AsyncExitStack
from itertools import product
from statistics import median

from benchmarks.node_flows import WORK, flow_of, inner_flow
from benchmarks.stage import IN_FLIGHT, echo_server, print_header, print_row
from chainstay import limits
from chainstay.errors import ChainstayError
from chainstay.protocol.messages import Options
from tests.support.claude_script import reply, tool_use
from tests.support.claude_server import FakeClaude
from tests.support.project import Project
from tests.support.s3 import BUCKET, S3
from tests.support.temporal import Temporal

ROWS = 10_000
DELAYS = {"instant": 0, "slow": 0.3}
CONCURRENCY = {"instant": IN_FLIGHT, "slow": limits.CONCURRENCY}
PATIENCE = 300
"""A run that takes longer is cancelled."""


class Script:
    """Claude calls a tool once if it has any, and takes `delay` over each reply."""

    delay = 0

    def __call__(self, request):
        time.sleep(self.delay)
        calls = request.get("tools") and len(request["messages"]) == 1
        return reply(tool_use("echo", {"message": "m"})) if calls else "Done."


async def by_command(project, name, count):
    """From a cold process, which reads the rows from a file."""
    process = project.spawn("run", name, "--yes", "--json", *["--rows", "rows.csv"] * bool(count))
    try:
        stdout, stderr = await asyncio.to_thread(process.communicate)
    finally:
        process.terminate()
    assert stdout, stderr
    return json.loads(stdout)


async def by_client(project, name, count):
    rows = ({"message": f"m{number}"} for number in range(count)) if count else None
    handle = await project.runs.start(name, rows=rows, options=Options(approved_by="--yes"))
    try:
        await handle.result()
        return (await handle.view()).record.model_dump()
    except asyncio.CancelledError:
        await handle.cancel()
        raise


async def ways(stack, stage, store, servers):
    """Each way's project, and how it runs a flow. A store has its own Temporal, since a namespace has only one."""
    (folder := stage.project.directory / store).mkdir()
    address, blobs, found = stack.enter_context(Temporal(folder)).address, {}, {}
    if store == "s3":
        (folder / "s3").mkdir()
        os.environ.update(stack.enter_context(S3(folder / "s3")).env)
        blobs = {"blobs": f"s3://{BUCKET}/nodes"}
    for way in stage.chosen(("run", "worker", "api")):
        project = Project(folder, address)
        stack.callback(project.close)
        project.env |= {"CHAINSTAY_BLOBS": blobs["blobs"]} if blobs else {}
        project.connections({speed: {"url": each.url, "writes": "allow"} for speed, each in servers.items()})
        if way == "api":
            await stack.enter_async_context(project.worker(**blobs))
        elif way == "worker":
            await project.connect(**blobs)
            project.spawn_worker()
        found[way] = (project, by_command if way == "run" else by_client)
    for speed in servers:
        project.write(inner_flow(speed), speed)
    for project, start in found.values():  # SeaweedFS holds its first write back for seconds.
        project.write(flow_of(WORK["set"], "", ""), "first")
        await start(project, "first", 0)
    (folder / "one.csv").write_text("message\nm\n")
    (folder / "rows.csv").write_text("message\n" + "".join(f"m{number}\n" for number in range(stage.sized(ROWS))))
    return found


async def measure(project, start, name, work, count):
    started = time.perf_counter()
    record = await asyncio.wait_for(start(project, name, count), PATIENCE)
    seconds = time.perf_counter() - started
    assert record["status"] == "completed", record["error"]
    rows = record["steps"]["it"].get("rows")
    assert not rows or rows["succeeded"] + rows["failed"] * work.fails >= count, rows
    return seconds


async def cell(project, start, name, work, count, rounds):
    """The milliseconds, or why there are none: one work that fails does not end an hour's run."""
    try:
        if start is by_client:  # A worker that has been up for a while has met the flow.
            await start(project, name, min(count, 2))
        return f"{1000 * median([await measure(project, start, name, work, count) for _ in range(rounds)]):,.0f}"
    except TimeoutError:
        return f"over {PATIENCE} s"
    except (ChainstayError, AssertionError) as error:
        return f"FAILED: {' '.join(str(error).split())[:120]}"


def floor(work, count, speed):
    """The seconds that waiting for answers takes."""
    waves = 1 if work.on_table or not count else math.ceil(count / CONCURRENCY[speed])
    return work.waits * waves * DELAYS[speed]


async def on_store(stage, rounds, only, store, script, servers):
    async with AsyncExitStack() as stack:
        found = await ways(stack, stage, store, servers)
        print_header(f"Store: {store}; in ms", "Rows", "Answers", "Least", *found)
        shapes = stage.chosen(("single", "rows"))
        for number, ((label, work), shape, speed) in enumerate(product(WORK.items(), shapes, servers)):
            if only.lower() not in label.lower() or (speed == "slow" and not work.waits):
                continue
            count, name, cells = stage.sized(ROWS) if shape == "rows" else 0, f"work{number}", []
            script.delay, url = DELAYS[speed], servers[speed].url
            for project, start in found.values():
                project.write(flow_of(work, speed, url, count and CONCURRENCY[speed]), name)
                cells.append(await cell(project, start, name, work, count, 1 if count else rounds))
            print_row(label, f"{count or 1:,}", speed, f"{1000 * floor(work, count, speed):,.0f}", *cells)
    print()


async def run(stage, rounds, only):
    async with AsyncExitStack() as stack:
        claude = stack.enter_context(FakeClaude(script := Script()))
        os.environ |= {"ANTHROPIC_API_KEY": claude.api_key, "ANTHROPIC_BASE_URL": claude.url}
        servers = {speed: stack.enter_context(echo_server(DELAYS[speed])) for speed in stage.chosen(DELAYS)}
        for store in stage.chosen(("folder", "s3")):
            await on_store(stage, rounds, only, store, script, servers)
