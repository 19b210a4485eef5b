"""Chainstay against Temporal's MCP plugin, DBOS and a bare MCP client, taking turns against the same servers."""

import asyncio
import os
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

from benchmarks.contenders import CONTENDERS
from benchmarks.stage import IN_FLIGHT, print_table, timed

SECONDS = 4
"""About how long each contender's turn at a table lasts, whatever its rate."""


def table(server, tool):
    async def measure(run):
        count = IN_FLIGHT * 2
        while (seconds := await timed(run(server, tool, count, IN_FLIGHT))) < SECONDS / 2:
            count = int(count * min(SECONDS / seconds, 10))
        return count / seconds

    return measure


async def chain(run):
    return 1 / median([await timed(run("stateless", "echo", 10, 1)) for _ in range(20)])


async def many(run):
    return 200 / await timed(asyncio.gather(*(run("stateless", "echo", 3, 1) for _ in range(200))))


# Work: how it is measured, as a rate; and the least multiple of the plugin's rate and of the bare client's.
WORK = {
    "Read-only rows, stateless HTTP (rows/s)": (table("stateless", "echo"), 3.5, 0.85),
    "Read-only rows, server-everything over HTTP (rows/s)": (table("everything_http", "echo"), 20, 0.6),
    "Read-only rows, server-everything over stdio (rows/s)": (table("everything_stdio", "echo"), 20, 0.6),
    "Write rows, stateless HTTP (rows/s)": (table("stateless", "write"), 2, 0.5),
    "Ten read-only steps in sequence (ms)": (chain, 2, None),
    "200 three-step runs at once (runs/s)": (many, 2, None),
}


def against(ratio, target):
    return f"{ratio:.2f}" + (f" ({'meets' if ratio >= target else 'MISSES'} {target})" if target else "")


async def run(stage, rounds, only):
    lines = [("Work", *CONTENDERS, "Times the plugin", "Times the bare client")]
    async with AsyncExitStack() as stack:
        log = stack.enter_context(Path(os.devnull).open("w"))  # noqa: SIM115
        contenders = {name: await stack.enter_async_context(each(stage, log)) for name, each in CONTENDERS.items()}
        for work, (measure, over_plugin, over_bare) in WORK.items():
            if only.lower() not in work.lower():
                continue
            rates = {name: [] for name in contenders}
            for _ in range(rounds):
                for name, contender in contenders.items():
                    await contender("stateless", "echo", 3, 1)
                    rates[name].append(await measure(contender))
            ours, plugin, _, bare = found = [median(each) for each in rates.values()]
            shown = [f"{1000 / rate if '(ms)' in work else rate:,.0f}" for rate in found]
            lines.append((work, *shown, against(ours / plugin, over_plugin), against(ours / bare, over_bare)))
    print_table(*lines)
