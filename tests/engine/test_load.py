"""A busy worker: backlogs, a session for each row, stalls and large values."""

import asyncio
import gc
import time
import weakref
from types import SimpleNamespace

import pytest

from chainstay.clients.memory import Holder
from chainstay.engine.admission import Admission
from chainstay.limits import MB
from chainstay.storage.values import Values
from tests.support.flows import call, called, each, flow, ids, value
from tests.support.project import until
from tests.support.servers import is_running


async def test_a_worker_whose_calls_queue_leaves_new_runs_with_temporal(idle_project, stateful, monkeypatch):
    project = idle_project
    monkeypatch.setattr("chainstay.engine.admission._SHORT_QUEUE", 0)
    monkeypatch.setattr("chainstay.engine.admission._PAUSE_FOR_EACH_QUEUED", 1)
    stateful.fault(hold=True, tool="create")
    project.write(flow(stateful, call("a", "create", id="{{ input }}"), connection={"max_sessions": 2}))

    async def begun(runs):
        described = [await project.runs.client.get_workflow_handle(run.id).describe() for run in runs]
        return sum(each.history_length > 2 for each in described)

    async with project.worker():
        first = [await project.start(None, number) for number in range(3)]
        await until(project.runs.runtime.admission._pause_for_queues)
        later = await asyncio.gather(*(project.start(None, number) for number in range(3, 15)))
        assert await begun(later) < len(later)
        monkeypatch.undo()
        stateful.clear_faults()
        records = [await project.wait(run.id) for run in first + later]
    assert {(record.status, record.steps["a"].attempts) for record in records} == {("completed", 1)}
    assert called(stateful, "create") == list(range(15))


async def test_a_full_worker_pauses_a_sticky_poll_only_after_one_that_brought_a_new_run(monkeypatch):
    monkeypatch.setattr("chainstay.engine.admission._MOST_IN_HAND", 1)
    for name in ("_LONGEST_PAUSE", "_LONGEST_STICKY_PAUSE"):
        monkeypatch.setattr(f"chainstay.engine.admission.{name}", 600)
    slots, sticky = Admission().tuner()._get_workflow_task_slot_supplier(), SimpleNamespace(is_sticky=True)

    def use(permit, *, begun):
        slots.mark_slot_used(used := SimpleNamespace(permit=permit, slot_info=SimpleNamespace(is_sticky=begun)))
        return used

    async def is_held(poll):
        return not (await asyncio.wait([poll], timeout=0.05))[0]

    first, second = await slots.reserve_slot(sticky), await slots.reserve_slot(sticky)
    new_run = use(first, begun=False)
    assert slots.try_reserve_slot(sticky) is None
    poll = asyncio.create_task(slots.reserve_slot(sticky))
    assert await is_held(poll)
    begun_run = use(second, begun=True)
    await poll
    poll = asyncio.create_task(slots.reserve_slot(sticky))
    assert await is_held(poll)
    slots.release_slot(new_run)
    slots.release_slot(begun_run)
    await poll


async def test_a_run_that_waits_for_a_session_does_not_hold_up_a_workers_stop(idle_project, stateful):
    project = idle_project
    steps = [call("a", "create", id="{{ input }}"), {"id": "ask", "type": "approval", "message": "Go on?"}]
    async with project.worker():
        await project.run(flow(stateful, *steps, connection={"max_sessions": 1, "session": "run"}), 1)
        waiting = await project.start(None, 2)
        await until(lambda: project.runs.runtime.admission._queued)
    assert called(stateful, "create") == [1]
    async with project.worker():
        assert (await project.wait(waiting.id)).status == "waiting"
    assert called(stateful, "create") == [1, 2]


async def test_max_sessions_bounds_the_processes_of_a_connection_that_rows_fill_in(project, stdio):
    arguments = [*stdio.command[1:], "--token={{ row.id }}"]
    run = await project.start(
        flow(stdio, each("a", "get"), connection={"args": arguments, "max_sessions": 2}), rows=ids(3)
    )
    ending, most = asyncio.create_task(project.wait(run.id)), 0
    while not ending.done():
        most = max(most, sum(map(is_running, stdio.pids())))
        await asyncio.sleep(0.02)
    assert (ending.result().output["succeeded"], most) == (3, 2)


@pytest.mark.parametrize("most", [1, 4])
async def test_a_session_for_each_row_waits_for_no_idle_time(project, stateful, monkeypatch, most):
    monkeypatch.setattr("chainstay.clients.mcp.slots.PATIENCE_SECONDS", 600)
    connection = {"headers": {"X-Row": "{{ row.id }}"}, "max_sessions": most + 1}
    record = await project.run(flow(stateful, each("a", "create"), connection=connection), rows=ids(12))
    assert (record.output["succeeded"], called(stateful, "create")) == (12, list(range(12)))


async def test_time_for_which_the_worker_stands_still_puts_no_write_in_doubt(project, ledger):
    ledger.fault(hold=True, tool="create")
    run = await project.start(flow(ledger, call("a", "create", id=1) | {"timeout": 2}))
    await until(lambda: ledger.calls("create"))
    ledger.clear_faults()
    time.sleep(2.1)  # The worker is on this loop.
    assert (await project.wait(run.id)).status == "completed"


@pytest.mark.parametrize(
    ("server", "budget"), [("ledger", "received"), ("ledger", "parsed"), ("stateful", "parsed"), ("stdio", "parsed")]
)
async def test_a_large_result_waits_its_turn_outside_its_timeout_and_a_small_one_passes(
    project, request, server, budget
):
    server, memory = request.getfixturevalue(server), project.runs.runtime.memory
    budget = getattr(memory, budget)
    fetch = call("a", "big", size="{{ input }}") | {"timeout": 2, "retry": {"attempts": 1}}
    project.write(flow(server, fetch, output="{{ steps.a.result | length }}"))
    with Holder(memory, is_call=True) as other:
        await other._take(budget, budget.size)
        large = await project.start(None, MB)
        await until(lambda: len(budget.shares) == 2)
        assert (await project.run(None, 10)).output == 10
        await asyncio.sleep(2.1)
        assert (await project.runs.get(large.id).view()).record.status == "running"
    assert ((await project.wait(large.id)).output, budget.shares) == (MB, {})


async def test_an_answer_that_waits_for_the_parser_does_not_time_out(project, ledger):
    memory = project.runs.runtime.memory
    fetch = call("a", "big", size=MB) | {"timeout": 2, "retry": {"attempts": 1}}
    async with memory._computing:
        run = await project.start(flow(ledger, fetch, output="{{ steps.a.result | length }}"))
        await until(lambda: memory.parsed.shares)
        await asyncio.sleep(2.1)
    assert (await project.wait(run.id)).output == MB


async def test_a_steps_large_values_are_freed_when_it_ends(project, monkeypatch):
    class Tracked(dict):
        pass

    loaded, load = [], Values._load

    def tracked(self, key):
        loaded.append(weakref.ref(found := Tracked(load(self, key))))
        return found

    monkeypatch.setattr(Values, "_load", tracked)
    steps = [value("a", text="{{ 'x' * 400000 }}"), value("b", length="{{ steps.a.text | length }}")]
    gc.disable()
    try:
        assert (await project.run(flow(None, *steps))).output == {"length": 400000}
        assert [each() is None for each in loaded] == [True]
    finally:
        gc.enable()


async def test_a_step_waits_for_room_to_load_a_large_value_but_not_for_ever(project, monkeypatch):
    memory = project.runs.runtime.memory
    steps = [value("a", text="{{ 'x' * 400000 }}"), value("b", length="{{ steps.a.text | length }}")]
    monkeypatch.setattr(memory.loaded, "_lease", 600)
    with Holder(memory) as other:
        await other.load(memory.loaded.size)
        run = await project.start(flow(None, *steps))
        await until(lambda: len(memory.loaded.shares) == 2)
        await asyncio.sleep(0.2)
        assert len(memory.loaded.shares) == 2
        monkeypatch.setattr(memory.loaded, "_lease", 0)
        assert (await project.wait(run.id)).output == {"length": 400000}


@pytest.mark.parametrize(
    ("fields", "sizes"),
    [
        ({}, [70_000, 5, 300_000]),
        ({"mode": "replace"}, [70_000, 5, 300_000]),
        ({"mode": "append"}, [0, 0, 0, 70_000, 5, 300_000]),
        ({"first_only": True}, [70_000] * 3),
    ],
)
async def test_a_rows_large_value_is_kept_out_of_the_journal_and_outlasts_a_retry(project, ledger, fields, sizes):
    fetch = call("a", "big", size="{{ row.size }}") | {"for_each": "{{ rows }}", **fields}
    ledger.fault(error="not yet", tool="get", times=1)
    document = flow(ledger, fetch, call("b", "get", id=1), output="{{ steps.a.rows }}")
    failed = await project.run(document, rows=[{"size": size} for size in (70_000, 5, 300_000)])
    made = len(ledger.calls("big"))
    record = await project.retry(failed.id)
    assert ([len(row.get("a", "")) for row in record.output], len(ledger.calls("big"))) == (sizes, made)
    segments = list(project.settings.home.glob("blobs/runs/**/calls-*-page-*/*"))
    assert segments and max(path.stat().st_size for path in segments) < 10_000
