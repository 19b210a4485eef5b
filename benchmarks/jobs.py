"""The work that every contender is given."""

import asyncio
from dataclasses import dataclass

from benchmarks.stage import IN_FLIGHT


@dataclass
class Job:
    """One run, in which each row goes through `tools` in turn, and each call sends the answer of the one before."""

    tools: list[str]
    rows: int = 1
    server: str = "stateless"
    in_place: bool = False
    """Chainstay writes a row's steps in place, and not in a flow of their own."""

    def messages(self):
        return [f"m{number}" for number in range(self.rows)]


async def through(call, tools, message):
    for tool in tools:
        message = await call(tool, message)
    return message


async def in_lanes(call, job):
    waiting, answers = enumerate(job.messages()), [None] * job.rows

    async def lane():
        for number, message in waiting:
            answers[number] = await through(call, job.tools, message)

    await asyncio.gather(*(lane() for _ in range(min(IN_FLIGHT, job.rows))))
    return answers
