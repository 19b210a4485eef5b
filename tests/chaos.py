"""Kills and stalls workers, Temporal and MCP servers at random, and holds the runs against the servers' ledgers.

python -m tests.chaos --faults 200 --seed 1
"""

import argparse
import asyncio
import os
import random
import signal
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from temporalio.service import RPCError

from chainstay.errors import ChainstayError
from chainstay.protocol.decisions import Decision
from tests.support.claude_script import reply, tool_use
from tests.support.claude_server import FakeClaude
from tests.support.flows import call, each
from tests.support.project import Project, until
from tests.support.servers import Ledger, is_running
from tests.support.temporal import Temporal

RETRY = {"retry": {"attempts": 8, "initial_interval": "200ms"}}
ROWS = 300
STUCK_SECONDS = 180


def write(name, offset, connection="acme"):
    return call(name, "create", id=f"{{{{ input.base + {offset} }}}}") | {"connection": connection} | RETRY


def read(name):
    return call(name, "slow", seconds=0.2) | RETRY


# Each flow, and how many writes a run of it owes, numbered up from its `base`.
FLOWS = {
    "chain": (
        [write("a", 0), read("b"), write("c", 1), write("d", 2) | {"needs": ["a"]}, read("e") | {"needs": ["c", "d"]}],
        3,
    ),
    "session": ([write("a", 0, "local"), read("b"), write("c", 1, "local")], 2),
    "approval": ([write("a", 0, "guarded"), read("b"), write("c", 1, "guarded")], 2),
    "table": ([each("look", "get") | RETRY, each("add", "create", over="steps.look.rows") | RETRY], ROWS),
    "lenient_table": ([each("add", "create", continue_on_error=True, connection="guarded") | RETRY], ROWS),
    "sub_flow": ([{"id": "sub", "type": "flow", "flow": "chain", "input": "{{ input }}"}, write("after", 3)], 4),
    "agent": (
        [{"id": "agent", "type": "agent", "prompt": "{{ input.base | string }}", "connections": ["acme"]} | RETRY],
        3,
    ),
}


def agent_turn(request):
    first = request["messages"][0]["content"]
    base, turn = int(first if isinstance(first, str) else first[0]["text"]), len(request["messages"]) // 2
    return reply("Writing.", tool_use("create", {"id": base + turn}), delay=0.05) if turn < 3 else "Done."


@dataclass
class Run:
    id: str
    flow: str
    base: int
    retries: list[str] = field(default_factory=list)


class Chaos:
    def __init__(self, stack, directory, seed):
        self.random = random.Random(seed)
        self.temporal = stack.enter_context(Temporal(directory))
        self.remote = stack.enter_context(Ledger(directory))
        self.local = stack.enter_context(Ledger(directory, "stdio", handshake=True))
        claude = stack.enter_context(FakeClaude(agent_turn))
        self.env = {"ANTHROPIC_API_KEY": claude.api_key, "ANTHROPIC_BASE_URL": claude.url}
        self.project = Project(directory, self.temporal.address)
        stack.callback(self.project.close)
        self.project.connections(
            {
                "acme": self.remote.connection(writes="allow"),
                "guarded": self.remote.connection(),
                "local": self.local.connection(writes="allow"),
            }
        )
        for name, (steps, _) in FLOWS.items():
            self.project.write({"steps": steps}, name)
        self.workers = [self.project.spawn_worker(env=self.env) for _ in range(2)]
        self.runs = []
        self.faults = Counter()
        self.calm = False

    async def run(self, faults):
        await self.project.connect()
        async with asyncio.TaskGroup() as group:
            for name in FLOWS:
                group.create_task(self.keep_running(name))
            await until(lambda: len(self.remote.calls()) > 10)
            for _ in range(faults):
                await asyncio.sleep(self.random.uniform(0.5, 3))
                await self.strike()
            self.calm = True
        summary = await self.check()
        for worker in self.workers:
            worker.kill()
        await until(lambda: not any(map(is_running, self.local.pids())), timeout=10)
        return summary

    async def strike(self):
        index = self.random.randrange(len(self.workers))
        worker, pause = self.workers[index], self.random.uniform(0.5, 9)
        fault = self.random.choice(
            ["kill worker"] * 3
            + [
                "stall worker",
                "stop worker",
                "kill Temporal",
                "stall Temporal",
                "kill server",
                "stall server",
                "kill stdio",
            ]
        )
        self.faults[fault] += 1
        if fault.startswith("stall"):
            process = {"worker": worker, "Temporal": self.temporal.process, "server": self.remote.process}[fault[6:]]
            process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(pause)
            process.send_signal(signal.SIGCONT)
        elif fault.endswith("worker"):
            worker.send_signal(signal.SIGKILL if fault == "kill worker" else signal.SIGTERM)
            self.workers[index] = self.project.spawn_worker(env=self.env)
        else:
            target = {"Temporal": self.temporal, "server": self.remote, "stdio": self.local}[fault[5:]]
            target.kill()
            await asyncio.to_thread(target.start)
        for index, worker in enumerate(self.workers):  # As a supervisor would, for one that started with Temporal down.
            if worker.poll() is not None:
                self.workers[index] = self.project.spawn_worker(env=self.env)

    async def keep_running(self, name):
        while not self.calm:
            base = 1000 * (len(self.runs) + 1)
            run = Run(f"{name}-{base}", name, base)
            self.runs.append(run)
            deadline = None
            while not await self.nudge(run):
                deadline = deadline or (self.calm and asyncio.get_running_loop().time() + STUCK_SECONDS)
                assert not deadline or asyncio.get_running_loop().time() < deadline, f"{run} is stuck"
                await asyncio.sleep(0.4)

    async def nudge(self, run):
        """Does what an operator would, and never asks for a write again. True once the run has completed."""
        rows = [{"id": run.base + number} for number in range(ROWS)] if "table" in run.flow else None
        try:
            handle = await self.project.runs.start(run.flow, {"base": run.base}, rows=rows, id=run.id)
            record = (await handle.view()).record
            for wait in record.waiting:
                await handle.decide(Decision(action="approve" if wait.kind == "approval" else "skip", id=wait.id))
            lost_rows = any(set(step.rows.errors) - {"outcome_unknown"} for step in record.steps.values() if step.rows)
            if record.status == "failed" or (record.status == "completed" and lost_rows):
                code = record.error.code if record.error else "connection"
                assert code in ("outcome_unknown", "connection", "timeout"), f"{run}: {record.error}"
                run.retries.append(code)
                await self.project.runs.retry(run.id, unknown="skip")
                return False
        except RPCError:
            return False
        except ChainstayError as error:
            assert "nothing changed" in error.message, error.message
            return False
        return record.status == "completed"

    async def check(self):
        written = Counter(
            each["arguments"]["id"] for server in (self.remote, self.local) for each in server.calls("create")
        )
        assert [number for number, count in written.items() if count > 1] == [], "written twice"
        unknown = 0
        for run in self.runs:
            lines = [line for line in await self.project.audit(run.id) if line.get("tool") == "create"]
            said = {
                outcome: {line["arguments"]["id"] for line in lines if line["outcome"] == outcome}
                for outcome in ("succeeded", "outcome_unknown")
            }
            owed = set(range(run.base, run.base + FLOWS[run.flow][1]))
            assert said["succeeded"] <= set(written), f"{run}: a success without its write"
            assert said["succeeded"] | said["outcome_unknown"] == owed, f"{run}: a write is not accounted for"
            unknown += len(said["outcome_unknown"] - said["succeeded"])
            if "table" in run.flow:
                rows = (await self.project.wait(run.id)).output["rows"]
                assert [row["id"] for row in rows] == sorted(owed), f"{run}: rows are missing or out of order"
                assert all(
                    row["id"] in written if row["_success"] else row["_error_code"] == "outcome_unknown" for row in rows
                )
        retries = sum(len(run.retries) for run in self.runs)
        return {
            "faults": dict(self.faults),
            "runs": len(self.runs),
            "writes": len(written),
            "unknown": unknown,
            "retries": retries,
        }


async def chaos(directory, faults, seed):
    with ExitStack() as stack:
        return await Chaos(stack, directory, seed).run(faults)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for variable in [name for name in os.environ if name.startswith(("ANTHROPIC_", "TEMPORAL_"))]:
        del os.environ[variable]
    folder = Path(tempfile.mkdtemp(prefix="chainstay-chaos-"))
    print(f"Ledgers, journals and worker.log are in {folder}")
    print(asyncio.run(chaos(folder, options.faults, options.seed)))
