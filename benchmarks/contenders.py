"""Four ways to make the same calls. Each `run` makes `count` of them, `lanes` at a time, and checks the last answer."""

import asyncio
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from dbos import DBOS
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from temporalio import workflow
from temporalio.client import Client as Temporal
from temporalio.mcp import MCPPlugin, TemporalMCPClient
from temporalio.worker import Worker

from benchmarks.stage import chain_flow, rows_flow


async def in_lanes(call, count, lanes):
    numbers = iter(range(count))
    answers = {}

    async def lane():
        for number in numbers:
            answers[number] = await call(f"m{number}")

    await asyncio.gather(*(lane() for _ in range(lanes)))
    assert len(answers) == count and answers[count - 1].endswith(f"m{count - 1}")


def mcp_client(server, log):
    return Client(server.get("url") or stdio_client(StdioServerParameters(**server), errlog=log))


async def answer(client, tool, message):
    return (await client.call_tool(tool, {"message": message})).content[0].text


@asynccontextmanager
async def pooled(stage, log):
    async with AsyncExitStack() as stack:
        clients = {name: await stack.enter_async_context(mcp_client(each, log)) for name, each in stage.servers.items()}
        yield clients


@asynccontextmanager
async def bare(stage, log):
    async with pooled(stage, log) as clients:
        yield lambda server, tool, count, lanes: in_lanes(partial(answer, clients[server], tool), count, lanes)


@asynccontextmanager
async def chainstay(stage, log):
    project = stage.project
    written = set()

    async def run(server, tool, count, lanes):
        name = f"{server}-{tool}-{'rows' if lanes > 1 else count}"
        if name not in written:
            written.add(name)
            project.write(rows_flow(server, tool) if lanes > 1 else chain_flow(server, count), name)
        rows = ({"message": f"m{number}"} for number in range(count)) if lanes > 1 else None
        output = await (await project.runs.start(name, rows=rows)).result()
        assert f"m{count - 1}" in str(output["rows"][-1] if rows else output["result"])
        assert rows is None or output["succeeded"] == count

    async with project.worker():
        yield run


# The plugin gets what Chainstay has: no sandbox, and an eager start.
@workflow.defn(sandboxed=False)
class PluginCalls:
    @workflow.run
    async def run(self, server: str, tool: str, count: int, lanes: int) -> None:
        await in_lanes(partial(answer, TemporalMCPClient(server), tool), count, lanes)


@asynccontextmanager
async def plugin(stage, log):
    client = await Temporal.connect(stage.project.address)
    servers = MCPPlugin({name: partial(mcp_client, each, log) for name, each in stage.servers.items()})
    async with Worker(client, task_queue="plugin", workflows=[PluginCalls], plugins=[servers]):
        yield lambda *job: client.execute_workflow(
            PluginCalls.run, args=job, id=uuid.uuid4().hex, task_queue="plugin", request_eager_start=True
        )


@asynccontextmanager
async def dbos(stage, log):
    database = f"sqlite:///{stage.project.directory}/dbos.sqlite"
    DBOS(config={"name": "bench", "system_database_url": database, "log_level": "ERROR"})
    async with pooled(stage, log) as clients:

        @DBOS.step()
        async def call(server, tool, message):
            return await answer(clients[server], tool, message)

        @DBOS.workflow()
        async def run(server, tool, count, lanes):
            await in_lanes(partial(call, server, tool), count, lanes)

        DBOS.launch()
        try:
            yield run
        finally:
            DBOS.destroy()


CONTENDERS = {"Chainstay": chainstay, "Plugin": plugin, "DBOS": dbos, "Bare client": bare}
