"""What ten times the rows, steps, agent turns or result size costs a deployed worker."""

import asyncio
import time
from statistics import median

import psutil

from benchmarks.stage import chain, chain_flow, print_table, processor_seconds, rows_flow, step, timed
from tests.support.claude_script import reply, tool_use
from tests.support.claude_server import FakeClaude
from tests.support.project import until


def rows(size):
    return rows_flow("everything_stdio", "echo"), ({"message": f"m{number}"} for number in range(size))


def steps(size):
    return chain_flow("stateless", size), None


def writes(size):
    return {"steps": chain("stateless", ["write"] * size, "m0")}, None


def turns(size):
    agent = {"id": "agent", "type": "agent", "prompt": str(size), "connections": ["stateless"], "max_steps": size + 1}
    return {"steps": [agent], "output": "{{ steps.agent.text }}"}, None


def result(size):
    fetch = step("fetch", "stateless", "big", "") | {"arguments": {"size": size}}
    return {"steps": [fetch], "output": "{{ steps.fetch.result | length }}"}, None


def take_turns(request):
    """Calls a tool as often as the prompt says."""
    first = request["messages"][0]["content"]
    wanted = int(first if isinstance(first, str) else first[0]["text"])
    return reply(tool_use("echo", {"message": "again"})) if len(request["messages"]) // 2 < wanted else "done"


WORK = {
    "Rows": (rows, 1_000_000),
    "Read steps": (steps, 1000),
    "Write steps": (writes, 1000),
    "Agent turns": (turns, 100),
    "Result bytes": (result, 20_000_000),
}


async def measure(project, make, size, env):
    """Seconds, the worker's share of them and its peak megabytes, and the longest history. Each has a new worker."""
    worker = project.spawn_worker(env=env)
    peak = 0

    async def one(size):
        flow, table = make(size)
        project.write(flow, "scale")
        handle = await project.runs.start("scale", rows=table)

        async def ended():
            nonlocal peak
            peak = max(peak, psutil.Process(worker.pid).memory_info().rss)
            return ending.done()

        ending = asyncio.ensure_future(timed(handle.result()))
        await until(ended, timeout=None)
        return handle.id, await ending

    await one(2)
    busy = processor_seconds(worker.pid)
    run_id, seconds = await one(size)
    busy = processor_seconds(worker.pid) - busy
    time.sleep(1)  # The list of runs lags a little.
    events = max([each.history_length async for each in project.runs.client.list_workflows(f"WorkflowId='{run_id}'")])
    worker.terminate()
    worker.wait()
    return seconds, busy, peak / 2**20, events


async def run(stage, rounds, only):
    await stage.project.connect()
    columns = ("Sizes", "Seconds", "Times as long", "Worker's CPU seconds", "Worker's peak MB", "Longest history")
    lines = [("Ten times the", *columns)]
    with FakeClaude(take_turns) as claude:
        env = {"ANTHROPIC_API_KEY": claude.api_key, "ANTHROPIC_BASE_URL": claude.url}

        async def typical(make, size):
            found = [await measure(stage.project, make, size, env) for _ in range(1 if make is rows else rounds)]
            return [median(each) for each in zip(*found, strict=True)]

        for name, (make, full) in WORK.items():
            if only.lower() in name.lower():
                size = stage.sized(full // 10)
                small, large = await typical(make, size), await typical(make, 10 * size)
                growth = large[0] / small[0]
                met = growth <= 11 and (make is not rows or large[2] <= min(400, 1.3 * small[2]))
                lines.append(
                    (
                        name.lower(),
                        f"{size:,} and {10 * size:,}",
                        f"{small[0]:.2f} and {large[0]:.2f}",
                        f"{growth:.1f} ({'meets' if met else 'MISSES'} 11)",
                        f"{small[1]:.2f} and {large[1]:.2f}",
                        f"{small[2]:.0f} and {large[2]:.0f}",
                        f"{large[3]:,.0f} events",
                    )
                )
    print_table(*lines)
