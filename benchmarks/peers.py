"""Chainstay against Temporal's MCP plugin, DBOS, Restate and a bare MCP client, taking turns on the same servers."""

import asyncio
import os
import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

from benchmarks.contenders import CONTENDERS
from benchmarks.jobs import Job
from benchmarks.stage import IN_FLIGHT, against, print_header, print_row

PEERS = ("Plugin", "DBOS", "Restate")
BEST = "Best peer"
_TURN_SECONDS = 4


async def timed_jobs(contender, *jobs):
    """The seconds that the jobs take, all at once. Every answer is checked afterwards."""
    started = time.perf_counter()
    found = await asyncio.gather(*map(contender, jobs))
    seconds = time.perf_counter() - started
    for job, answers in zip(jobs, found, strict=True):
        assert [each.removeprefix("Echo: ") for each in answers] == job.messages()
    return seconds


def table(tools, rows, **fields):
    async def measure(contender, stage):
        await timed_jobs(contender, Job(tools, IN_FLIGHT, **fields))
        return await timed_jobs(contender, Job(tools, max(2, stage.sized(rows)), **fields))

    return measure


def in_sequence(tools):
    async def measure(contender, stage):
        await timed_jobs(contender, Job(tools))
        return median([await timed_jobs(contender, Job(tools)) for _ in range(max(3, stage.sized(20)))])

    return measure


def at_once(tools, runs):
    async def measure(contender, stage):
        await timed_jobs(contender, Job(tools))
        return await timed_jobs(contender, *[Job(tools)] * stage.sized(runs))

    return measure


def by_rate(server, rows):
    """Worked out from a turn of a few seconds, since the plugin would take minutes."""

    async def measure(contender, stage):
        count, turn = IN_FLIGHT * 2, _TURN_SECONDS * stage.size
        while (seconds := await timed_jobs(contender, Job(["echo"], count, server))) < turn / 2:
            count = int(count * min(turn / seconds, 10))
        return stage.sized(rows) * seconds / count

    return measure


# How each work is timed, and how many times as fast as whom Chainstay should be.
WORK = {
    "1,600 read rows": (table(["echo"], 1600), {BEST: 3}),
    "1,600 write rows": (table(["write"], 1600), {BEST: 2}),
    "400 rows, each a read then a write, by name": (table(["echo", "write"], 400), {BEST: 2}),
    "400 rows, each a read then a write, in place": (table(["echo", "write"], 400, in_place=True), {BEST: 2}),
    "Ten reads": (in_sequence(["echo"] * 10), {BEST: 1}),
    "Ten steps, five of them writes": (in_sequence(["echo", "write"] * 5), {BEST: 1, "Plugin": 3}),
    "200 runs of read, read, write": (at_once(["echo", "echo", "write"], 200), {"DBOS": 1, "Plugin": 1.7}),
    "1,600 rows, server-everything over HTTP": (by_rate("everything_http", 1600), {"Plugin": 20, "Bare client": 0.6}),
    "1,600 rows, server-everything over stdio": (by_rate("everything_stdio", 1600), {"Plugin": 20, "Bare client": 0.6}),
}


def verdicts(seconds, targets):
    if peers := [seconds[name] for name in PEERS if name in seconds]:
        seconds = seconds | {BEST: min(peers)}
    judged = [name for name in {BEST: None} | targets if name in seconds and "Chainstay" in seconds]
    return "; ".join(f"{name}: {against(seconds[name] / seconds['Chainstay'], targets.get(name))}" for name in judged)


async def run(stage, rounds, only):
    async with AsyncExitStack() as stack:
        log = stack.enter_context(Path(os.devnull).open("w"))  # noqa: SIM115
        names = stage.chosen(CONTENDERS)
        contenders = {name: await stack.enter_async_context(CONTENDERS[name](stage, log)) for name in names}
        print_header("Work, in ms" + f", at {stage.size:g} of its size" * (stage.size != 1), *names, "Times as fast as")
        for work, (measure, targets) in WORK.items():
            if only.lower() in work.lower():
                able = [name for name in names if "floor" not in name.lower() or "server-everything" not in work]
                turns = [[await measure(contenders[name], stage) for name in able] for _ in range(rounds)]
                seconds = dict(zip(able, map(median, zip(*turns, strict=True)), strict=True))
                cells = (f"{1000 * seconds[name]:,.0f}" if name in able else "" for name in names)
                print_row(work, *cells, verdicts(seconds, targets))
    print()
