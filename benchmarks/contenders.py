"""Several ways to make the same calls. Each gives a function that does a `Job` and returns each row's last answer."""

import asyncio
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict
from functools import partial

import restate
from dbos import DBOS
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from temporalio import workflow
from temporalio.client import Client as Temporal
from temporalio.mcp import MCPPlugin, TemporalMCPClient
from temporalio.worker import Worker

from benchmarks.floor import floor
from benchmarks.jobs import Job, in_lanes, through
from benchmarks.restate_server import serving
from benchmarks.stage import IN_FLIGHT, chain, step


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
        yield lambda job: in_lanes(partial(answer, clients[job.server]), job)


def flows(job, name):
    """The job's flow and any sub-flow, by name."""

    def steps(first):
        last = f"{{{{ steps.s{len(job.tools) - 1} | tool_text }}}}"
        return {"steps": chain(job.server, job.tools, first), "output": last}

    if job.rows == 1:
        return {name: steps("m0")}
    each = {"id": "each", "for_each": "{{ rows }}", "concurrency": IN_FLIGHT, "into": "answer"}
    if len(job.tools) == 1:
        return {name: {"steps": [step("each", job.server, job.tools[0], "{{ row.message }}", **each)]}}
    if job.in_place:
        return {name: {"steps": [each | {"type": "flow", **steps("{{ row.message }}")}]}}
    each |= {"type": "flow", "flow": f"{name}-row", "input": {"message": "{{ row.message }}"}}
    return {name: {"steps": [each]}, f"{name}-row": steps("{{ input.message }}")}


@asynccontextmanager
async def chainstay(stage, log):
    project, names = stage.project, {}

    async def run(job):
        if (shape := (*job.tools, job.server, job.rows == 1, job.in_place)) not in names:
            names[shape] = f"job{len(names)}"
            for name, flow in flows(job, names[shape]).items():
                project.write(flow, name)
        rows = None if job.rows == 1 else ({"message": message} for message in job.messages())
        output = await (await project.runs.start(names[shape], rows=rows)).result()
        if rows is None:
            return [output]
        return [each["result"] if isinstance(each := row["answer"], dict) else each for row in output["rows"]]

    async with project.worker():
        yield run


# The plugin gets what Chainstay has: no sandbox, and an eager start.
@workflow.defn(sandboxed=False)
class PluginCalls:
    @workflow.run
    async def run(self, job: Job) -> list[str]:
        return await in_lanes(partial(answer, TemporalMCPClient(job.server)), job)


@asynccontextmanager
async def plugin(stage, log):
    client = await Temporal.connect(stage.project.address)
    servers = MCPPlugin({name: partial(mcp_client, each, log) for name, each in stage.servers.items()})
    async with Worker(client, task_queue="plugin", workflows=[PluginCalls], plugins=[servers]):
        yield lambda job: client.execute_workflow(
            PluginCalls.run, job, id=uuid.uuid4().hex, task_queue="plugin", request_eager_start=True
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
        async def run(job):
            return await in_lanes(partial(call, job.server), job)

        DBOS.launch()
        try:
            yield run
        finally:
            DBOS.destroy()


@asynccontextmanager
async def restate_lanes(stage, log):
    """An invocation for each lane, since one invocation's journal is sequential."""
    service = restate.Service("Calls")
    async with pooled(stage, log) as clients:

        @service.handler()
        async def lane(context: restate.Context, given: dict) -> list:
            async def send(tool: str, message: str) -> str:
                return await answer(clients[given["server"]], tool, message)

            def call(tool, message):
                return context.run_typed(tool, send, tool=tool, message=message)

            return [await through(call, given["tools"], message) for message in given["messages"]]

        async with serving(restate.app([service]), stage.project.directory, log) as invoke:

            async def run(job):
                answers = job.messages()

                async def one(first):
                    messages = {"messages": answers[first::IN_FLIGHT]}
                    answers[first::IN_FLIGHT] = await invoke("Calls/lane", asdict(job) | messages)

                await asyncio.gather(*map(one, range(min(IN_FLIGHT, job.rows))))
                return answers

            yield run


CONTENDERS = {"Chainstay": chainstay, "Plugin": plugin, "DBOS": dbos, "Restate": restate_lanes, "Bare client": bare}
CONTENDERS |= {"Floor": floor, "Recorded floor": partial(floor, recorded=True)}
