"""20,000 prompts through the stand-in for the Message Batches API: undisturbed, and across three kills."""

import os
import time

import psutil

from benchmarks.stage import print_table
from tests.support.batch_kills import SCHEMA, STEP, double, three_kills
from tests.support.claude_server import FakeClaude

PROMPTS = int(os.environ.get("BENCH_PROMPTS", "20000"))


async def undisturbed(project, api, size, env):
    project.write({"steps": [STEP | {"output_schema": SCHEMA}]})
    project.spawn_worker(env=env)
    record = await project.wait((await project.start(None, rows=[{"n": number} for number in range(size)])).id)
    assert record.output["succeeded"] == size, record.error
    return record


async def run(stage, rounds, only):
    project = stage.project
    await project.connect()
    lines = [("Run", "Prompts", "Paid for", "Batches", "`cost_usd`", "The stand-in's bill", "Seconds", "Worker's MB")]
    for name, work in {"Undisturbed": undisturbed, "Three kills": three_kills}.items():
        if only.lower() in name.lower():
            with FakeClaude(double) as api:
                began = time.perf_counter()
                record = await work(
                    project, api, PROMPTS, {"ANTHROPIC_API_KEY": api.api_key, "ANTHROPIC_BASE_URL": api.url}
                )
                seconds, memory = (
                    time.perf_counter() - began,
                    psutil.Process(project.processes[-1].pid).memory_info().rss,
                )
                project.close()
                project.processes.clear()
            paid = (f"{PROMPTS:,}", f"{len(api.billed):,}", len(api.batches.made))
            lines.append(
                (name, *paid, f"{record.cost_usd:.4f}", f"{api.dollars:.4f}", f"{seconds:.0f}", memory // 2**20)
            )
    print_table(*lines)
