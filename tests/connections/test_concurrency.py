"""How many calls a server gets at once, by its own record."""

import asyncio
import json

import pytest

from chainstay.connections.file_lock import file_lock
from tests.support import npm
from tests.support.flows import call, called, each, flow, ids
from tests.support.project import until


def slow(seconds, **fields):
    return each("a", "slow", **fields) | {"arguments": {"seconds": seconds}}


def most_at_once(server):
    return max(each["in_flight"] for each in server.calls())


@pytest.fixture
def graph(project):
    """The file of npm's server-memory, and a flow that adds each row to it."""
    graph, (command, *args) = project.directory / "graph.jsonl", npm.memory_command()
    project.connections(
        {"acme": {"command": command, "args": args, "env": {"MEMORY_FILE_PATH": str(graph)}, "writes": "allow"}}
    )
    entity = {"name": "n{{ row.id }}", "entityType": "person", "observations": []}
    project.write(flow(None, call("keep", "create_entities", entities=[entity]) | {"for_each": "{{ rows }}"}))
    return graph


async def test_server_memory_keeps_every_write_of_overlapping_runs(project, graph):
    records = await asyncio.gather(*(project.run(None, rows=ids(200)[half::2]) for half in (0, 1)))
    assert [record.output["succeeded"] for record in records] == [100, 100]
    assert len({json.loads(line)["name"] for line in graph.read_text().splitlines()}) == 200


async def test_and_of_two_commands_at_once(project, graph):
    for half in (0, 1):
        (project.directory / f"{half}.json").write_text(json.dumps(ids(1000)[half::2]))
    commands = (asyncio.to_thread(project.cli, "run", "flow", "--rows", f"{half}.json") for half in (0, 1))
    assert [done.returncode for done in await asyncio.gather(*commands)] == [0, 0]
    assert len({json.loads(line)["name"] for line in graph.read_text().splitlines()}) == 1000


async def test_a_suspended_holder_of_the_lock_keeps_others_waiting_only_so_long(tmp_path):
    asked = []

    async def queued():
        asked.append(True)

    async with file_lock(tmp_path / "a", queued, 5):
        assert not asked
        async with file_lock(tmp_path / "a", queued, 0.05):
            assert asked


@pytest.mark.parametrize(
    ("step", "connection", "most"),
    [
        ({}, {"trust_hints": False}, 1),
        ({"concurrency": 3}, {"trust_hints": False}, 3),
        ({}, {"trust_hints": False, "concurrency": 2}, 2),
        ({}, {"read_only": ["slow"]}, 4),
    ],
)
async def test_a_stdio_servers_writes_overlap_only_on_request(project, stdio, step, connection, most):
    record = await project.run(flow(stdio, slow(0.3, **step), connection=connection), rows=ids(4))
    assert (record.output["succeeded"], most_at_once(stdio)) == (4, most)


async def test_the_limit_holds_over_runs_and_waiting_uses_no_timeout(project, ledger):
    project.write(flow(ledger, slow(0.4, timeout=1.5), connection={"concurrency": 2}))
    records = await asyncio.gather(*(project.run(None, rows=ids(6)) for _ in range(2)))
    assert [record.steps["a"].attempts for record in records] == [6, 6]
    assert most_at_once(ledger) == 2


async def test_a_write_that_waits_is_not_in_doubt_and_a_cancel_frees_the_queue(project, stdio):
    stdio.fault(hold=True, tool="create")
    run = await project.start(flow(stdio, each("a", "create")), rows=ids(5))
    await until(lambda: stdio.calls("create"))
    await run.cancel()
    await project.wait(run.id)
    assert [row.get("_error_code") for row in await project.rows_so_far(run.id)].count("outcome_unknown") == 1
    stdio.clear_faults()
    await project.run(None, rows=[{"id": 7}])
    assert called(stdio, "create")[1:] == [7]
