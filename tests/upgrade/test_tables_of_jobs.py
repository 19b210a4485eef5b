"""The first release ran each row's sub-flow or agent in the workflow. Rows that it left half done go on there."""

import asyncio
import json

from chainstay.worker import build_worker
from tests.support.claude_script import reply, tool_use
from tests.support.flows import called, create, flow, ids, sub_flow
from tests.support.prompts import agent, prompt_of, turn_of
from tests.support.released import FORMAT_1, released

EACH = {"for_each": "{{ input.list }}", "concurrency": 2}
HALVES = [create("a", "{{ input.id }}"), create("b", "{{ input.id + 50 }}")]


async def run_released(project, path, rows, *, status):
    name, env = project.settings.task_queue, released(FORMAT_1, project.directory / "released")
    said = await asyncio.to_thread(
        project.cli, "run", path, "--id", name, "--input", json.dumps({"list": rows}), env=env
    )
    assert said.returncode == status, said.stderr
    return name


async def test_a_failed_table_of_sub_flows_is_retried(idle_project, ledger):
    project = idle_project
    ledger.fault(refuse="busy", where={"id": 51}, times=1)
    project.write(flow(ledger, *HALVES), "inner")
    path = project.write(flow(None, sub_flow("each", "inner", input={"id": "{{ row.id | int }}"}, **EACH)))
    name = await run_released(project, path, ids(20), status=1)
    assert 1 in called(ledger, "create") and 19 not in called(ledger, "create")
    assert json.loads((await asyncio.to_thread(project.cli, "retry", name)).stdout)["succeeded"] == 20
    assert called(ledger, "create") == [*range(20), *range(50, 70)]


async def test_a_waiting_table_of_agents_goes_on(idle_project, ledger, claude):
    project = idle_project
    api = claude(lambda asked: "Done." if turn_of(asked) else reply(tool_use("create", {"id": int(prompt_of(asked))})))
    path = project.write(flow(ledger, agent(prompt="{{ row.id }}", **EACH), writes="ask"))
    name = await run_released(project, path, ids(10), status=3)
    await asyncio.to_thread(project.cli, "resume", name)
    async with build_worker(project.runs.client, (await project.runs.get(name).view()).task_queue):
        while (record := await project.wait(name)).waiting:
            await project.decide(name, "approve", id=record.waiting[0].id)
    assert (called(ledger, "create"), len(api.requests)) == ([*range(10)], 20)
