"""`chainstay run` of one step from a cold process, against a script that only imports the SDKs and makes the call."""

import subprocess
import sys
import time
from statistics import median

from benchmarks.stage import against, chain_flow, print_table

_SCRIPT = """
import asyncio, sys, temporalio.worker, mcp
async def main():
    async with mcp.Client(sys.argv[1]) as client:
        await client.call_tool("echo", {"message": "m0"})
asyncio.run(main())
"""
_SERVER_LINGERS = 4


async def run(stage, rounds, only):
    project = stage.project
    path = project.write(chain_flow("stateless", 1), "one")
    script = [sys.executable, "-c", _SCRIPT, stage.servers["stateless"]["url"]]
    ways = {
        "The script": lambda: subprocess.run(script),
        "`run`, Temporal already up": lambda: project.cli("run", path),
        "`run`, starting the embedded Temporal": lambda: project.cli("run", path, env={"TEMPORAL_ADDRESS": ""}),
    }
    seconds = {name: [] for name in ways}
    for _ in range(2 * rounds - 1):
        for name, way in ways.items():
            started = time.perf_counter()
            way().check_returncode()
            seconds[name].append(time.perf_counter() - started)
        time.sleep(_SERVER_LINGERS)
    floor, *ours = (median(each) for each in seconds.values())
    print_table(
        ("From a cold process", "Seconds", "The script's share of that"),
        ("The script", f"{floor:.2f}", ""),
        *((name, f"{each:.2f}", against(floor / each, 0.5)) for name, each in zip(list(ways)[1:], ours, strict=True)),
    )
