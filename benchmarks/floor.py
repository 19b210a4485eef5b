"""The least that a run on Temporal can cost: a local activity for each step, and one synced file before each write.

It reads no flow, checks nothing and records no result, and it posts its requests without an MCP client.
A table is one activity that stores nothing at all, so it shows what the server alone allows.

With `recorded` it adds the least that Chainstay's promises need, still as empty files: a first activity that stores
the flow, an entry for each answer, and a memo from which the run can be read with no worker. A table's writes each
wait for a synced file, which those that come together share.
"""

import asyncio
import os
import uuid
from contextlib import asynccontextmanager
from datetime import timedelta

import aiohttp
from mcp_types import CLIENT_CAPABILITIES_META_KEY, PROTOCOL_VERSION_META_KEY
from mcp_types.version import LATEST_MODERN_VERSION
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

from benchmarks.jobs import Job, in_lanes

_META = {PROTOCOL_VERSION_META_KEY: LATEST_MODERN_VERSION, CLIENT_CAPABILITIES_META_KEY: {}}
_HEADERS = {
    "accept": "application/json, text/event-stream",
    "mcp-protocol-version": LATEST_MODERN_VERSION,
    "mcp-method": "tools/call",
}
_LIMIT = timedelta(minutes=1)


@workflow.defn(sandboxed=False)
class Floor:
    @workflow.run
    async def run(self, tools: list[str], recorded: bool) -> list[str]:
        message = "m0"
        if recorded:
            await workflow.execute_local_activity("begin", start_to_close_timeout=_LIMIT)
        for tool in tools:
            message = await workflow.execute_local_activity("call", args=[tool, message], start_to_close_timeout=_LIMIT)
        if recorded:
            workflow.upsert_memo({f"step{number}": {"status": "completed"} for number in range(len(tools))})
        return [message]


@workflow.defn(sandboxed=False)
class FloorOfRows:
    @workflow.run
    async def run(self, job: Job) -> list[str]:
        return await workflow.execute_activity("rows", job, start_to_close_timeout=_LIMIT)


@asynccontextmanager
async def floor(stage, log, *, recorded=False):
    client, url = await Client.connect(stage.project.address), stage.servers["stateless"]["url"]
    queue, syncing, gathering = uuid.uuid4().hex, asyncio.Lock(), None
    (folder := stage.project.directory / queue).mkdir()

    def enter(*, sync=True):
        with (folder / uuid.uuid4().hex).open("xb", buffering=0) as file:
            file.write(b"entry")
            if sync:
                os.fsync(file.fileno())
        if sync and recorded:  # Or a power cut could lose the file's name.
            os.fsync(descriptor := os.open(folder, os.O_RDONLY))
            os.close(descriptor)

    @activity.defn
    async def begin() -> None:
        await asyncio.to_thread(enter)

    async def post(tool, message):
        params = {"name": tool, "arguments": {"message": message}, "_meta": _META}
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        async with http.post(url, json=request, headers=_HEADERS | {"mcp-name": tool}) as response:
            return (await response.json())["result"]["content"][0]["text"]

    async def sync_next():
        nonlocal gathering
        async with syncing:
            gathering = None
            await asyncio.to_thread(enter)

    async def post_for_row(tool, message):
        nonlocal gathering
        if recorded and tool == "write":
            await (gathering := gathering or asyncio.create_task(sync_next()))
        return await post(tool, message)

    @activity.defn
    async def rows(job: Job) -> list[str]:
        return await in_lanes(post_for_row, job)

    @activity.defn
    async def call(tool: str, message: str) -> str:
        if tool == "write":
            await asyncio.to_thread(enter)
        answer = await post(tool, message)
        if recorded:
            await asyncio.to_thread(enter) if tool == "write" else enter(sync=False)
        return answer

    async with (
        aiohttp.ClientSession() as http,
        Worker(client, task_queue=queue, workflows=[Floor, FloorOfRows], activities=[begin, call, rows]),
    ):

        def run(job):
            kind, args = (Floor, [job.tools, recorded]) if job.rows == 1 else (FloorOfRows, [job])
            return client.execute_workflow(
                kind.run, args=args, id=uuid.uuid4().hex, task_queue=queue, request_eager_start=True
            )

        yield run
