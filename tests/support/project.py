"""A user's folder of flows, with a worker in the test's own process or in one that can be killed."""

import asyncio
import json
import os
import subprocess
import sys
import uuid
from contextlib import asynccontextmanager

from temporalio.client import Client

from chainstay.json_values import dumps
from chainstay.protocol.decisions import Decision
from chainstay.protocol.messages import Options
from chainstay.runs.audit import audit
from chainstay.runs.control import Runs
from chainstay.settings import Settings
from chainstay.worker import ChainstayPlugin, build_worker


async def until(condition, timeout=60):
    """Waits, without blocking the loop, until a plain or async function gives something true."""
    async with asyncio.timeout(timeout):
        while not (found := await result if asyncio.iscoroutine(result := condition()) else result):
            await asyncio.sleep(0.03)
    return found


class Project:
    """
    record = await project.run({"steps": [...]}, input, rows=[...], yes=True)   # until it ends or waits
    record = await project.decide(record.id, "approve")
    project.cli("run", "flows/x.yaml")                                          # the real command, as a process
    """

    def __init__(self, directory, address):
        self.directory = directory
        self.address = address
        self.flows = directory / "flows"
        self.flows.mkdir(parents=True, exist_ok=True)
        self.settings = Settings(
            home=directory / "home",
            flows=self.flows,
            connections=directory / "connections.yaml",
            data=directory,
            task_queue=f"test-{uuid.uuid4().hex}",
        )
        self.env = {
            "TEMPORAL_ADDRESS": address,
            "CHAINSTAY_HOME": str(self.settings.home),
            "CHAINSTAY_TASK_QUEUE": self.settings.task_queue,
        }
        self.processes = []
        self.runs = None

    async def connect(self, nodes=(), **settings):
        plugin = ChainstayPlugin(self.settings.model_copy(update=settings), nodes=nodes)
        self.runs = Runs(await Client.connect(self.address, plugins=[plugin]))
        return self.runs

    @asynccontextmanager
    async def worker(self, nodes=(), **settings):
        """A worker in this process, with a client and an MCP pool of its own."""
        runs = await self.connect(nodes, **settings)
        async with build_worker(runs.client, self.settings.task_queue) as worker:
            yield worker

    def write(self, flow, name="flow"):
        """Saves a flow, given as a dict or as YAML text."""
        path = self.flows / (f"{name}.yaml" if isinstance(flow, str) else f"{name}.json")
        path.write_text(flow if isinstance(flow, str) else json.dumps(flow, indent=1))
        return path

    def connections(self, connections=None, **sections):
        draft = self.directory / "connections.new"
        draft.write_text(json.dumps({"connections": connections or {}, **sections}))
        draft.replace(self.settings.connections)

    async def start(self, flow, input=None, *, name="flow", rows=None, yes=False, dry_run=False):
        """`flow` is saved first, unless it is None."""
        if flow is not None:
            self.write(flow, name)
        options = Options(approved_by="--yes" if yes else None, dry_run=dry_run) if yes or dry_run else None
        return await self.runs.start(name, input, rows=rows, options=options)

    async def run(self, flow, input=None, **options):
        return await self.wait((await self.start(flow, input, **options)).id)

    async def wait(self, run_id, **options):
        """The record, with its whole output as plain JSON, once the run has ended or waits for a person."""
        handle = self.runs.get(run_id)
        view = await handle.wait(**options)
        view.record.output = json.loads(dumps(await handle.output(view)))
        return view.record

    async def decide(self, run_id, action, **fields):
        handle = self.runs.get(run_id)
        wait = await handle.decide(Decision(action=action, by="tester", **fields))

        async def heard():
            return wait.id not in [each.id for each in (await handle.view()).record.waiting]

        await until(heard)
        return await self.wait(run_id)

    async def retry(self, run_id, **options):
        await self.runs.retry(run_id, **options)
        return await self.wait(run_id)

    async def audit(self, run_id):
        view = await self.runs.get(run_id).view()
        return [line async for line in audit(self.runs.runtime.blobs, view.run)]

    async def rows_so_far(self, run_id):
        handle = self.runs.get(run_id)
        return list(await handle.rows_so_far(await handle.view()))

    def spawn(self, *arguments, env=None, **options):
        """Starts `chainstay ARGUMENTS` in the project's folder. It is killed when the test ends."""
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        process = subprocess.Popen(
            [sys.executable, "-m", "chainstay", *map(str, arguments)],
            cwd=self.directory,
            env={**os.environ, **self.env, **(env or {})},
            text=True,
            **options,
        )
        self.processes.append(process)
        return process

    def spawn_worker(self, *arguments, env=None):
        """A deployed worker, which logs to worker.log."""
        with (self.directory / "worker.log").open("a") as log:
            return self.spawn("worker", *arguments, env=env, stdout=log, stderr=log)

    def cli(self, *arguments, env=None, timeout=120):
        process = self.spawn(*arguments, env=env)
        stdout, stderr = process.communicate(timeout=timeout)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def close(self):
        for process in self.processes:
            process.kill()
            process.communicate()
