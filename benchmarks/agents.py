"""An agent for each row, on a deployed worker of this code and of release 0.1.0, and on the bare SDKs, taking turns."""

import asyncio
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack
from statistics import median

from temporalio.client import Client

from benchmarks.stage import IN_FLIGHT, against, print_table, processor_seconds
from tests.support.claude_script import by_turn, reply, tool_use
from tests.support.claude_server import FakeClaude
from tests.support.project import Project
from tests.support.released import FORMAT_1, released
from tests.support.temporal import Temporal

ROWS = 400
TARGET = 10
AGENT = {
    "id": "agent",
    "type": "agent",
    "connections": ["stateless"],
    "prompt": "Look up {{ row.message }}.",
    "for_each": "{{ rows }}",
    "concurrency": IN_FLIGHT,
}


async def deploy(stack, stage, claude, commit):
    """Gives a function that runs so many rows. Releases must not share a Temporal."""
    (folder := stage.project.directory / (commit or "now")).mkdir()
    project = Project(folder, stack.enter_context(Temporal(folder)).address)
    stack.callback(project.close)
    project.connections({"stateless": stage.servers["stateless"]})
    project.write({"steps": [AGENT], "output": "{{ steps.agent.succeeded }}"}, "agents")
    code = released(commit, folder / "code") if commit else {}
    worker = project.spawn_worker(env=code | {"ANTHROPIC_API_KEY": claude.api_key, "ANTHROPIC_BASE_URL": claude.url})
    client, queue = await Client.connect(project.address), project.settings.task_queue

    async def work(count):
        rows = [{"message": f"m{number}"} for number in range(count)]
        return await client.execute_workflow("agents", {"rows": rows}, id=uuid.uuid4().hex, task_queue=queue)

    return await measuring(work, claude, worker.pid, project.settings.home)


async def bare(stack, stage, claude):
    command = [sys.executable, "-m", "benchmarks.bare_agents", stage.servers["stateless"]["url"]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen(command, env=claude.environment(), **pipes))

    async def work(count):
        print(count, file=process.stdin, flush=True)
        return int(await asyncio.to_thread(process.stdout.readline))

    return await measuring(work, claude, process.pid, None)


async def measuring(work, claude, pid, home):
    def counters():
        files = sum(path.is_file() for path in home.rglob("*")) if home else 0
        return files, 1000 * processor_seconds(pid), 1000 * time.process_time()

    async def measure(count):
        """Rows a second; and for each row, files and the milliseconds of the worker and of the stand-in."""
        before, started = counters(), time.perf_counter()
        succeeded = await work(count)
        seconds = time.perf_counter() - started
        assert (succeeded, len(claude.requests)) == (count, 2 * count)
        claude.requests.clear()
        return count / seconds, *((now - then) / count for now, then in zip(counters(), before, strict=True))

    await measure(2)
    return measure


async def run(stage, rounds, only):
    with ExitStack() as stack:
        claude = stack.enter_context(FakeClaude(by_turn(reply(tool_use("echo", {"message": "m"})), "Found.")))
        workers = [await deploy(stack, stage, claude, commit) for commit in (FORMAT_1, None)]
        workers.append(await bare(stack, stage, claude))
        turns = [[await measure(stage.sized(ROWS)) for measure in workers] for _ in range(rounds)]
    old, new, floor = ([median(each) for each in zip(*side, strict=True)] for side in zip(*turns, strict=True))
    per_row = ("Files a row", "Worker's ms a row", "Stand-in's ms a row")
    print_table(
        (f"{stage.sized(ROWS):,} agents of two turns and a tool", "Rows a second", *per_row, "Times 0.1.0"),
        ("0.1.0", *(f"{each:.1f}" for each in old), ""),
        ("Now", *(f"{each:.1f}" for each in new), against(new[0] / old[0], TARGET)),
        ("The bare SDKs", *(f"{each:.1f}" for each in floor), against(floor[0] / old[0], None)),
    )
