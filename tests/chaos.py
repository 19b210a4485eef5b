"""Breaks workers, Temporal, MCP servers and the blob store at random, and holds the runs against the servers' ledgers.

python -m tests.chaos --faults 500 --seed 1
"""

import argparse
import asyncio
import os
import random
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

from temporalio.service import RPCError

from chainstay.errors import ChainstayError
from chainstay.protocol.decisions import Decision
from chainstay.storage.blobs import LostBlobError, StoreError
from tests.support import power
from tests.support.claude_script import reply, tool_use
from tests.support.claude_server import FakeClaude
from tests.support.flows import CONFIRM, call, created, each, loop, sub_flow
from tests.support.history import reset
from tests.support.project import Project, until
from tests.support.servers import Ledger, is_running
from tests.support.temporal import Temporal

RETRY = {"retry": {"attempts": 8, "initial_interval": "200ms"}}
ROWS = 200
PATIENT = {"retry": {"attempts": 15, "initial_interval": "200ms", "max_interval": 4}, "timeout": 12}
STUCK_SECONDS = 180


def write(name, offset, connection="acme"):
    return call(name, "create", id=f"{{{{ input.base + {offset} }}}}") | {"connection": connection} | RETRY


def read(name):
    return call(name, "slow", seconds=0.2) | RETRY


BASE = "{{ input.base + row }}"
LOOK = call("look", "get", id="{{ row.id }}") | {"for_each": "{{ rows[:3] }}", "continue_on_error": True}
ID, SAME_ROW = "{{ row.id }}", {"output": {}}
PAIR = "[{'id': input.base + row}, {'id': input.base + row + 1}]"
BULK = call("add", "create_many", ids="{{ chunk | map(attribute='id') | list }}")
BULK |= {"for_each": "{{ rows }}", "rows_per_call": 15, "select": "made"}
FAULTS = [
    *["kill worker"] * 3,
    *("stall worker", "stop worker", "kill Temporal", "stall Temporal", "kill server", "stall server", "kill stdio"),
    *("power cut", "store away", "reset", "reset", "gateway error", "gateway error", "refusals"),
]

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
    "confirmed_table": ([each("add", "create", confirm=CONFIRM) | PATIENT], ROWS),
    "confirmed_once_table": ([each("add", "create", confirm=CONFIRM, once="{{ row.id }}") | PATIENT], ROWS),
    "once_table": ([each("add", "create", over="rows + rows[:20]", once="{{ row.id }}", timeout=12) | RETRY], ROWS),
    "first_only": ([LOOK, each("add", "create", over="steps.look.rows", first_only=True) | RETRY], 1),
    "fallback": ([LOOK, write("main", 0, "refusing"), write("spare", 0) | {"catches": ["main"], "recover": True}], 1),
    "sub_flow": ([sub_flow("sub", "chain", input="{{ input }}"), write("after", 3)], 4),
    "once_sub_flows": ([sub_flow("sub", "chain", for_each=[0, 3, 0], input={"base": BASE}, once=BASE)], 6),
    "loop_table": ([loop(call("look", "get", id=ID) | RETRY, call("add", "create", id=ID) | RETRY, **SAME_ROW)], ROWS),
    "confirmed_loop_table": ([loop(call("add", "create", id=ID) | {"confirm": CONFIRM} | PATIENT, **SAME_ROW)], ROWS),
    "confirmed_chunks_table": ([BULK | {"confirm": CONFIRM} | PATIENT], ROWS),
    "nested_loops": ([loop(each("add", "create", over=PAIR, connection="guarded") | RETRY, over="[0, 2, 4]")], 6),
    "paced_sub_flows": ([sub_flow("sub", "chain", for_each=[0, 3], input={"base": BASE}, concurrency=1)], 6),
    "agents": (
        [{"id": "agent", "type": "agent", "for_each": [0, 3], "prompt": f"{BASE} ", "connections": ["acme"]} | RETRY],
        6,
    ),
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
    asked: int = 0
    resetting: bool = False
    done: bool = False


class Chaos:
    def __init__(self, stack, directory, seed):
        self.random = random.Random(seed)
        self.temporal = stack.enter_context(Temporal(directory))
        self.remote = stack.enter_context(Ledger(directory))
        self.local = stack.enter_context(Ledger(directory, "stdio", handshake=True))
        self.refusing = stack.enter_context(Ledger(directory))
        claude = stack.enter_context(FakeClaude(agent_turn))
        self.env = {"ANTHROPIC_API_KEY": claude.api_key, "ANTHROPIC_BASE_URL": claude.url}
        self.project = Project(directory, self.temporal.address)
        stack.callback(self.project.close)
        self.project.connections(
            {
                "acme": self.remote.connection(writes="allow"),
                "guarded": self.remote.connection(),
                "refusing": self.refusing.connection(writes="allow"),
                "local": self.local.connection(writes="allow"),
            }
        )
        for name, (steps, _) in FLOWS.items():
            self.project.write({"steps": steps}, name)
        self.store, self.synced = self.project.settings.home / "blobs", directory / "synced.log"
        stack.enter_context(patch("os.fsync", power.noting(self.synced)))
        self.workers = [self.spawn_worker() for _ in range(2)]
        self.emptied = 0
        self.runs = []
        self.faults = Counter()
        self.calm = False

    async def run(self, faults):
        await self.project.connect()
        async with asyncio.TaskGroup() as group:
            operators = [group.create_task(self.keep_running(name)) for name in FLOWS]
            await until(lambda: len(self.remote.calls()) > 10)
            for _ in range(faults):
                await asyncio.sleep(self.random.uniform(0.3, 2.5))
                await self.strike()
            self.calm = True
            self.remote.clear_faults()
            while not all(operator.done() for operator in operators):
                await asyncio.sleep(1)
                self.supervise()
        summary = await self.check()
        for worker in self.workers:
            worker.kill()
        await until(lambda: not any(map(is_running, self.local.pids())), timeout=10)
        return summary

    def spawn_worker(self):
        with (self.project.directory / "worker.log").open("a") as log:
            command = [sys.executable, "-P", power.__file__, self.synced, "worker"]
            env = {**os.environ, **self.project.env, **self.env}
            worker = subprocess.Popen(command, cwd=self.project.directory, env=env, stdout=log, stderr=log)
        self.project.processes.append(worker)
        return worker

    def supervise(self):
        """Starts a worker again that has exited, such as one that began while Temporal was down."""
        self.workers = [worker if worker.poll() is None else self.spawn_worker() for worker in self.workers]

    async def strike(self):
        index = self.random.randrange(len(self.workers))
        worker, pause = self.workers[index], self.random.uniform(0.5, 9)
        fault = self.random.choice(FAULTS)
        self.faults[fault] += 1
        if fault.startswith("stall"):
            process = {"worker": worker, "Temporal": self.temporal.process, "server": self.remote.process}[fault[6:]]
            process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(pause)
            process.send_signal(signal.SIGCONT)
        elif fault.endswith("worker"):
            worker.send_signal(signal.SIGKILL if fault == "kill worker" else signal.SIGTERM)
            self.workers[index] = self.spawn_worker()
        elif fault.startswith("kill"):
            target = {"Temporal": self.temporal, "server": self.remote, "stdio": self.local}[fault[5:]]
            target.kill()
            await asyncio.to_thread(target.start)
        else:
            await getattr(self, fault.replace(" ", "_"))(pause)
        self.supervise()

    async def power_cut(self, _):
        for worker in self.project.processes:
            worker.kill()
            worker.wait()
        self.emptied += power.cut(self.store, self.synced)

    async def store_away(self, pause):
        away = self.store.rename(self.store.with_name("away"))
        await asyncio.sleep(pause / 2)
        away.rename(self.store)

    async def reset(self, _):
        run = self.random.choice([run for run in self.runs if not run.done])
        run.resetting = True
        with suppress(RPCError):
            await reset(self.project.runs.client, run.id)
        run.resetting = False

    async def gateway_error(self, _):
        self.remote.clear_faults()
        for fault in ({"rpc_error": -32001}, {"status": 504, "ran": True}, {"status": 502}):
            self.remote.fault(**fault, tool="create", times=self.random.randint(1, 3))
            self.remote.fault(**fault, tool="create_many", times=1)

    async def refusals(self, _):
        self.remote.clear_faults()
        self.remote.fault(refuse="busy", tool="get", times=10)
        self.refusing.clear_faults()
        self.refusing.fault(refuse="busy", times=1)

    async def keep_running(self, name):
        while not self.calm:
            base = 1000 * (len(self.runs) + 1)
            run = Run(f"{name}-{base}", name, base)
            self.runs.append(run)
            deadline = None
            while not await self.nudge(run):
                deadline = deadline or (self.calm and asyncio.get_running_loop().time() + STUCK_SECONDS)
                assert not deadline or asyncio.get_running_loop().time() < deadline, f"{run} is stuck"
                await asyncio.sleep(0.6)
            run.done = True

    async def nudge(self, run):
        """Does what an operator would, and never asks for a write again. True once the run has completed."""
        rows = [{"id": run.base + number} for number in range(ROWS if "table" in run.flow else 3)]
        try:
            handle, resets = self.project.runs.get(run.id), self.faults["reset"]
            if not await handle.exists():
                await self.project.runs.start(run.flow, {"base": run.base}, rows=rows, id=run.id)
            record = (await handle.view()).record
            # Where the flow can look for itself, a doubt that stands is left to a retry, which looks again.
            unknown = "keep" if "confirmed" in run.flow else "skip"
            for wait in record.waiting:
                action = "approve" if wait.kind == "approval" else "fail" if unknown == "keep" else "skip"
                await handle.decide(Decision(action=action, id=wait.id))
                run.asked += action != "approve"
            lost_rows = any(set(step.rows.errors) - {"outcome_unknown"} for step in record.steps.values() if step.rows)
            if record.status == "failed" or (record.status == "completed" and lost_rows):
                code = record.error.code if record.error else "rows"
                assert code in ("outcome_unknown", "connection", "timeout", "tool_error", "cancelled", "rows"), (
                    f"{run}: {record.error}"
                )
                run.retries.append(code)
                await self.project.runs.retry(run.id, unknown=unknown)
                return False
        except LostBlobError:
            raise
        except (RPCError, StoreError):
            return False
        except ChainstayError as error:
            assert "nothing changed" in error.message or "is still" in error.message, error.message
            return False
        return record.status == "completed" and not run.resetting and resets == self.faults["reset"]

    async def check(self):
        servers = (self.remote, self.local, self.refusing)
        written = Counter(number for server in servers for number in created(server))
        assert [number for number, count in written.items() if count > 1] == [], "written twice"
        unknown = confirmed = 0
        for run in self.runs:
            lines = [line for line in await self.project.audit(run.id) if "create" in (line.get("tool") or "")]
            succeeded, doubted = (
                {
                    line["arguments"].get("id") or line["arguments"]["ids"][0]
                    for line in lines
                    if line["outcome"] == outcome
                }
                for outcome in ("succeeded", "outcome_unknown")
            )
            owed = set(range(run.base, run.base + FLOWS[run.flow][1]))
            assert succeeded <= set(written), f"{run}: a success without its write"
            if run.flow == "first_only":  # Whichever row came first made the call.
                assert len(succeeded | doubted) == 1 >= sum(written[run.base + row] for row in range(3)), run
            else:
                assert succeeded | doubted == owed, f"{run}: a write is not accounted for"
            assert "confirmed" not in run.flow or succeeded == owed, f"{run}: `confirm` left a doubt"
            unknown += len(doubted - succeeded)
            confirmed += sum(line["confirmed"] for line in lines)
            if "table" in run.flow:
                rows = (await self.project.wait(run.id)).output["rows"][:ROWS]
                assert [row["id"] for row in rows] == sorted(owed), f"{run}: rows are missing or out of order"
                # A loop goes on past a skipped doubt.
                made = written.keys() | (doubted if "loop" in run.flow else set())
                assert all(
                    row["id"] in made if row["_success"] else row["_error_code"] == "outcome_unknown" for row in rows
                )
                assert "confirmed" not in run.flow or all(row["_success"] for row in rows), run
        looking = [run for run in self.runs if "confirmed" in run.flow]
        return {
            "faults": dict(self.faults),
            "runs": len(self.runs),
            "writes": len(written),
            "unknown": unknown,
            "retries": sum(len(run.retries) for run in self.runs),
            "files emptied": self.emptied,
            "with confirm": {"runs": len(looking), "found": confirmed, "asked": sum(run.asked for run in looking)},
        }


async def chaos(directory, faults, seed):
    with ExitStack() as stack:
        return await Chaos(stack, directory, seed).run(faults)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for variable in [name for name in os.environ if name.startswith(("ANTHROPIC_", "TEMPORAL_"))]:
        del os.environ[variable]
    folder = Path(tempfile.mkdtemp(prefix="chainstay-chaos-"))
    print(f"Ledgers, journals and worker.log are in {folder}")
    print(asyncio.run(chaos(folder, options.faults, options.seed)))
