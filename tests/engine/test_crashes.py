"""Real processes, really killed. Each test holds several runs at different points, and takes them through one fault."""

import asyncio
import signal
from collections import Counter

from tests.support.flows import call, called, each, flow, ids
from tests.support.project import Project, until
from tests.support.servers import Ledger
from tests.support.temporal import Temporal


def twice(server, tool="create"):
    return [number for number, count in Counter(called(server, tool)).items() if count > 1]


async def test_kill_9_repeats_no_write_and_loses_no_run(idle_project, ledger):
    project = idle_project
    worker = project.spawn_worker()
    for number in (40, 101, 102, 103, 104, 105, 106):
        ledger.fault(hold=True, where={"id": number})
    handles = {
        name: await project.start(flow(ledger, *steps), name=name, rows=ids(100))
        for name, steps in {
            "retried": [call("first", "create", id=100), call("write", "create", id=101)],
            "skipped": [call("write", "create", id=102), call("next", "create", id=112)],
            "failed": [call("write", "create", id=103)],
            "continues": [call("write", "create", id=104) | {"continue_on_error": True}],
            "reads": [call("read", "get", id=105)],
            "idempotent": [call("write", "put", id=106)],
            "table": [each("write", "create", concurrency=1)],
        }.items()
    }
    await until(lambda: len(ledger.calls()) == 41 + 7)
    worker.kill()
    worker.wait()
    ledger.clear_faults()
    assert [row["_success"] for row in await project.rows_so_far(handles["table"].id)] == [True] * 40 + [False] + [
        None
    ] * 59
    project.spawn_worker()
    records = {name: await project.wait(handle.id) for name, handle in handles.items()}

    assert twice(ledger) == []
    assert {name: [wait.kind for wait in record.waiting] or record.status for name, record in records.items()} == {
        **{name: ["outcome_unknown"] for name in ("retried", "skipped", "failed", "table")},
        **dict.fromkeys(("continues", "reads", "idempotent"), "completed"),
    }
    assert records["continues"].output["error"]["code"] == "outcome_unknown"
    assert (called(ledger, "get"), called(ledger, "put")) == ([105, 105], [106, 106])
    assert [call["row"] for call in records["table"].waiting[0].calls] == [41]
    assert called(ledger, "create")[:100] == list(range(100))

    assert (await project.decide(handles["skipped"].id, "skip")).output["result"] == {"id": 112}
    assert (await project.decide(handles["failed"].id, "fail")).error.code == "outcome_unknown"
    table = (await project.decide(handles["table"].id, "skip")).output
    assert (table["succeeded"], table["rows"][40]["_error_code"], twice(ledger)) == (99, "outcome_unknown", [])
    assert (await project.decide(handles["retried"].id, "retry")).status == "completed"
    assert twice(ledger) == [101]


async def test_a_stalled_worker_wakes_to_send_at_most_one_write_which_is_already_in_doubt(idle_project, ledger):
    project = idle_project
    stalled = project.spawn_worker()
    handle = await project.start(flow(ledger, each("write", "create", continue_on_error=True)), rows=ids(1500))
    await until(lambda: len(ledger.calls()) > 200)
    stalled.send_signal(signal.SIGSTOP)
    async with project.worker():
        record = await project.wait(handle.id)
    sent = len(ledger.calls())
    stalled.send_signal(signal.SIGCONT)
    await asyncio.sleep(1.5)
    unknown = {int(row["id"]) for row in record.output["rows"] if not row["_success"]}
    # The signal can fall between the last check and the socket, for one call, which is then among those in doubt.
    assert (len(ledger.calls()) <= sent + 1, twice(ledger)) == (True, [])
    assert len(unknown) <= 4 * 8 and set(called(ledger, "create")) | unknown == set(range(1500))


async def test_killing_temporal_leaves_no_row_in_doubt(tmp_path, ledger):
    with Temporal(tmp_path) as server:
        project = Project(tmp_path, server.address)
        async with project.worker():
            handle = await project.start(
                flow(ledger, each("write", "create"), call("last", "put", id=1)), rows=ids(600)
            )
            await until(lambda: len(ledger.calls()) > 100)
            server.kill()
            await asyncio.to_thread(server.start)
            record = await project.wait(handle.id)
    assert (record.status, called(ledger, "create"), called(ledger, "put")) == ("completed", list(range(600)), [1])


async def test_killing_the_server_retries_a_read_and_not_a_write(project, tmp_path):
    with Ledger(tmp_path, "stdio") as server:
        server.fault(exit=True, tool="get", times=1)
        server.fault(exit=True, tool="create", times=1)
        record = await project.run(flow(server, call("read", "get", id=1), call("write", "create", id=1)))
    assert (record.steps["read"].attempts, record.error.code, called(server, "create")) == (2, "outcome_unknown", [1])
