"""A FastMCP server whose tools run as tasks. It needs the `fastmcp` environment of pypi.py.

Its argument is a folder. It notes each start and end in `ledger` there, and a task ends once `go` or `go-ID` exists.
"""

import asyncio
import os
import sys
from datetime import timedelta
from pathlib import Path

import mcp_types as types
from fastmcp import Context, FastMCP
from fastmcp.exceptions import ToolError
from fastmcp.utilities.tasks import TaskConfig
from fastmcp_tasks import TasksExtension

FOLDER = Path(sys.argv[1])
TASK = TaskConfig(mode="required", poll_interval=timedelta(milliseconds=200))
server = FastMCP("tasks")
server.add_extension(TasksExtension())


def note(line):
    with (FOLDER / "ledger").open("a") as ledger:
        ledger.write(f"{line}\n")


async def work(id):
    note(f"start {id}")
    try:
        while not ((FOLDER / "go").exists() or (FOLDER / f"go-{id}").exists()):
            await asyncio.sleep(0.02)
    except asyncio.CancelledError:
        note(f"cancelled {id}")
        raise
    note(f"end {id}")
    if id == "bad":
        raise ToolError("no such model")
    return {"built": id}


@server.tool(task=TASK)
async def build(id: str) -> dict:
    return await work(id)


@server.tool(task=TASK, annotations={"readOnlyHint": True})
async def survey(id: str) -> dict:
    return await work(id)


@server.tool(annotations={"readOnlyHint": True})
def find(id: str) -> dict:
    return {"found": False}


@server.tool(task=True)
async def save(id: str) -> dict:
    note(f"save {id}")
    return {"saved": id}


@server.tool(task=TASK)
async def deploy(ctx: Context) -> dict | types.InputRequiredResult:
    if not ctx.input_responses:
        note("start deploy")
        schema = {"type": "object", "properties": {"region": {"type": "string"}}, "required": ["region"]}
        asked = types.ElicitRequest(params=types.ElicitRequestFormParams(message="Where?", requested_schema=schema))
        return types.InputRequiredResult(input_requests={"where": asked})
    return ctx.input_responses["where"].content


server.run("http", host="127.0.0.1", port=int(os.environ["PORT"]), show_banner=False)
