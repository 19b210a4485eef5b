"""What ten times the rows, steps, agent turns or result size costs a deployed worker."""

import asyncio
import os
import time

import psutil

from benchmarks.stage import chain_flow, print_table, rows_flow, step, timed
from tests.support.claude_script import reply, tool_use
from tests.support.claude_server import FakeClaude
from tests.support.project import until

ROWS = int(os.environ.get("BENCH_ROWS", "1000000"))


def rows(size):
    return rows_flow("everything_stdio", "echo"), ({"message": f"m{number}"} for number in range(size))


def steps(size):
    return chain_flow("stateless", size), None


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


WORK = {"Rows": (rows, ROWS), "Steps": (steps, 1000), "Agent turns": (turns, 100), "Result bytes": (result, 20_000_000)}


async def measure(project, make, size, env):
    """Seconds, the worker's peak megabytes, and the events in the longest history. Each has a new worker."""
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
    run_id, seconds = await one(size)
    time.sleep(1)  # The list of runs lags a little.
    events = max([each.history_length async for each in project.runs.client.list_workflows(f"WorkflowId='{run_id}'")])
    worker.terminate()
    worker.wait()
    return seconds, peak / 2**20, events


async def run(stage, rounds, only):
    await stage.project.connect()
    lines = [("Ten times the", "Sizes", "Seconds", "Times as long", "Worker's peak MB", "Longest history")]
    with FakeClaude(take_turns) as claude:
        env = {"ANTHROPIC_API_KEY": claude.api_key, "ANTHROPIC_BASE_URL": claude.url}
        for name, (make, size) in WORK.items():
            if only.lower() in name.lower():
                small, large = [await measure(stage.project, make, each, env) for each in (size // 10, size)]
                growth = large[0] / small[0]
                met = growth <= 11 and (make is not rows or large[1] <= min(400, 1.3 * small[1]))
                lines.append(
                    (
                        name.lower(),
                        f"{size // 10:,} and {size:,}",
                        f"{small[0]:.2f} and {large[0]:.2f}",
                        f"{growth:.1f} ({'meets' if met else 'MISSES'} 11)",
                        f"{small[1]:.0f} and {large[1]:.0f}",
                        f"{large[2]:,} events",
                    )
                )
    print_table(*lines)
