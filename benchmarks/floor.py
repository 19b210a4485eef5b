"""The least that a run on Temporal can cost: a local activity for each step, and one synced file before each write.

It reads no flow, checks nothing and records no result, and it posts its requests without an MCP client.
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

_META = {PROTOCOL_VERSION_META_KEY: LATEST_MODERN_VERSION, CLIENT_CAPABILITIES_META_KEY: {}}
_HEADERS = {
    "accept": "application/json, text/event-stream",
    "mcp-protocol-version": LATEST_MODERN_VERSION,
    "mcp-method": "tools/call",
}


@workflow.defn(sandboxed=False)
class Floor:
    @workflow.run
    async def run(self, tools: list[str]) -> list[str]:
        message = "m0"
        for tool in tools:
            message = await workflow.execute_local_activity(
                "call", args=[tool, message], start_to_close_timeout=timedelta(minutes=1)
            )
        return [message]


@asynccontextmanager
async def floor(stage, log):
    """Only for a run of single steps."""
    client, url = await Client.connect(stage.project.address), stage.servers["stateless"]["url"]

    def enter():
        with (stage.project.directory / uuid.uuid4().hex).open("xb", buffering=0) as file:
            file.write(b"sending")
            os.fsync(file.fileno())

    @activity.defn
    async def call(tool: str, message: str) -> str:
        if tool == "write":
            await asyncio.to_thread(enter)
        params = {"name": tool, "arguments": {"message": message}, "_meta": _META}
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        async with http.post(url, json=request, headers=_HEADERS | {"mcp-name": tool}) as response:
            return (await response.json())["result"]["content"][0]["text"]

    async with (
        aiohttp.ClientSession() as http,
        Worker(client, task_queue="floor", workflows=[Floor], activities=[call]),
    ):
        yield lambda job: client.execute_workflow(
            Floor.run, job.tools, id=uuid.uuid4().hex, task_queue="floor", request_eager_start=True
        )
