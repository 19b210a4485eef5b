"""What someone who reads a run's history in Temporal finds."""

import asyncio
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, Worker

from chainstay.json_schema.schema import Schema
from chainstay.protocol.decisions import Decision
from chainstay.walk.graph_walk import GraphWalk
from chainstay.worker import ChainstayPlugin
from tests.support.claude_script import by_turn, reply, tool_use
from tests.support.delay import delaying_proxy
from tests.support.flows import call, called, create, each, flow, ids, sub_flow, value
from tests.support.history import activities, calls
from tests.support.project import Project, until

TUNING = "chainstay.engine.first_state.TUNING"


async def test_each_call_has_one_entry_on_a_cold_worker_and_a_warm_one(project, ledger):
    project.write(flow(ledger, call("a", "get", id=1) | {"name": "Look"}, create("b", 2), call("c", "echo", text="x")))
    seen = []
    for _ in range(4):
        found = await activities(project.runs.client, (await project.run(None)).id)
        assert [(each.name, each.summary) for each in found[1:]] == [
            ("mcp_call", "a (Look): get on acme"),
            ("mcp_call", "b: create on acme"),
            ("mcp_call", "c: echo on acme"),
        ]
        seen.append([each.local for each in found[1:]])
    assert (seen[0], [True] * 3 in seen, called(ledger, "create")) == ([False] * 3, True, [2] * 4)


async def test_a_write_that_needs_a_session_of_its_own_has_one_entry(project, stateful):
    record = await project.run(flow(stateful, call("a", "count"), call("b", "count")))
    assert (record.output["result"], len(await calls(project.runs.client, record.id))) == ({"count": 2}, 2)


async def test_a_failed_call_is_a_failed_entry_with_its_attempts_and_the_steps_timeout(project, ledger):
    record = await project.run(
        flow(ledger, call("slow", "slow", seconds=30) | {"timeout": "300ms"}, connection={"timeout": 20})
    )
    (entry,) = await calls(project.runs.client, record.id)
    assert (entry.failure, entry.last_failure, entry.attempt, entry.most_attempts) == ("timeout", "timeout", 3, 3)
    assert (entry.timeout, record.error.code, len(ledger.calls())) == (30, "timeout", 3)


@pytest.mark.parametrize(
    ("fault", "failure", "attempt"), [({"error": "no"}, "tool_error", 1), ({"status": 503, "times": 1}, None, 2)]
)
async def test_a_local_call_shows_its_failure_and_attempts_too(project, ledger, fault, failure, attempt):
    project.write(flow(ledger, call("a", "get", id=1) | {"continue_on_error": True}))
    while not (await calls(project.runs.client, (await project.run(None)).id))[0].local:
        pass
    ledger.fault(**fault)
    (entry,) = await calls(project.runs.client, (await project.run(None)).id)
    assert (entry.local, entry.failure, entry.attempt) == (True, failure, attempt)


async def test_a_slow_local_call_shows_in_the_record_and_can_be_cancelled(project, ledger):
    project.write(flow(ledger, create("a", 1)))
    while not (await calls(project.runs.client, (await project.run(None)).id))[0].local:
        pass
    ledger.fault(hold=True)
    handle = await project.start(None)

    async def running():
        return [step.status for step in (await handle.view()).record.steps.values()] == ["running"]

    await until(running)
    await handle.cancel()
    record = await project.wait(handle.id)
    assert (record.status, record.steps["a"].error.code) == ("cancelled", "outcome_unknown")


async def test_a_local_write_outlasts_a_workflow_task_that_times_out(idle_project, ledger, temporal):
    async with delaying_proxy(temporal.port) as proxy:
        project = Project(idle_project.directory, proxy.address)
        project.write(flow(ledger, create("a", "{{ input.n }}")))
        async with project.worker():
            while not (await calls(project.runs.client, (await project.run(None, {"n": 0})).id))[0].local:
                pass
            ledger.fault(hold=True)
            queue = project.settings.task_queue
            handle = await idle_project.runs.client.start_workflow(
                "flow", {"n": 1}, id=queue, task_queue=queue, task_timeout=timedelta(seconds=2)
            )
            await until(lambda: 1 in called(ledger, "create"))
            proxy.round_trip = 60

            async def timed_out():
                events = (await handle.fetch_history()).events
                return any(each.HasField("workflow_task_timed_out_event_attributes") for each in events)

            await until(timed_out)
            proxy.round_trip = 0
            await asyncio.sleep(0.7)  # For the worker to hear of it, and drop the run from its cache.
            ledger.clear_faults()
            assert ((await project.wait(queue)).status, called(ledger, "create").count(1)) == ("completed", 1)


async def test_a_table_is_one_entry_which_fails_if_the_step_does(project, ledger):
    ledger.fault(refuse="no", where={"id": 2})
    record = await project.run(flow(ledger, each("a", "get", continue_on_error=True), each("b", "create")), rows=ids(5))
    assert [(each.summary, each.failure) for each in await calls(project.runs.client, record.id)] == [
        ("a: get on acme, for each row", None),
        ("b: create on acme, for each row", "tool_error"),
    ]


async def test_rounds_and_an_agents_calls_are_named(project, ledger, claude):
    claude(by_turn(reply(tool_use("get", {"id": 1})), "Done."))
    poll = call("poll", "get", id=1) | {"repeat": {"until": "previous is not none"}}
    record = await project.run(
        flow(ledger, poll, {"id": "think", "type": "agent", "prompt": "Go.", "connections": ["acme"]})
    )
    found = await activities(project.runs.client, record.id)
    assert [each.summary for each in found if each.name == "mcp_call"] == [
        f"poll: get on acme, round {n}" for n in (1, 2)
    ]
    assert [each.summary for each in found if "claude" in each.name] == [
        "think: Claude, turn 1",
        "think: get on acme",
        "think: Claude, turn 2",
    ]


async def test_a_call_whose_timeout_has_grown_is_not_cut_short_by_temporal(project, ledger):
    project.connections({"acme": ledger.connection(timeout=1)})
    record = await project.run({"steps": [{"id": "ask", "type": "approval", "message": "Go?"}, call("a", "get", id=1)]})
    project.connections({"acme": ledger.connection(timeout=600)})
    assert (await project.decide(record.id, "approve")).status == "completed"
    assert ((await calls(project.runs.client, record.id))[-1].timeout > 600, len(ledger.calls())) == (True, 1)


async def test_a_host_may_have_activities_of_any_plain_name(idle_project):
    def named(name):
        async def own():
            return name

        return activity.defn(name=name)(own)

    own = [named(name) for name in ("log", "http", "wait", "agent", "script", "begin", "sub_flow", "claude_turn")]
    async with Worker(idle_project.runs.client, task_queue=idle_project.settings.task_queue, activities=own):
        record = await idle_project.run(flow(None, {"id": "a", "type": "log", "message": "hi"}))
    assert record.output == {"message": "hi"}


async def memo_bytes(project, run_id):
    return (await project.runs.client.get_workflow_handle(run_id).describe()).raw_info.memo.ByteSize()


async def test_the_memo_stays_small_under_many_large_steps(project, ledger):
    steps = [call(f"s{n}", "create", id=n, note="{{ 'x' * 19000 }}") for n in range(120)]
    record = await project.run(flow(ledger, *steps), dry_run=True)
    assert (record.status, await memo_bytes(project, record.id) < 32_000) == ("completed", True)
    assert [len(step.preview.samples[0]["arguments"]["note"]) for step in record.steps.values()] == [19000] * 120


async def test_the_memo_stays_small_under_large_waits_which_are_still_shown_whole(project, ledger):
    steps = [call(f"s{n}", "create", id=n, note="{{ 'x' * 19000 }}") | {"needs": []} for n in range(12)]
    record = await project.run(flow(ledger, *steps, writes="ask"))
    assert (len(record.waiting), await memo_bytes(project, record.id) < 32_000) == (12, True)
    assert all(len(wait.calls[0]["arguments"]["note"]) == 19000 for wait in record.waiting)
    while record.waiting:
        record = await project.decide(record.id, "approve", id=record.waiting[-1].id)
    assert (record.status, called(ledger, "create")) == ("completed", list(range(12)))


async def test_a_waiting_sub_flow_does_not_freeze_a_branch_that_polls(project, ledger, monkeypatch):
    monkeypatch.setattr(f"{TUNING}.long_history", 60)
    project.write(flow(ledger, create("first", 1), create("asks", 2) | {"connection": ledger.connection()}), "inner")
    project.write(flow(None, sub_flow("deeper", "inner")), "middle")
    poll = value("count", n="{{ (previous.n or 0) + 1 }}") | {
        "repeat": {"until": "result.n == 60", "every": "5ms"},
        "needs": [],
    }
    handle = await project.start(flow(None, sub_flow("sub", "middle"), poll))

    async def polled():
        record = (await handle.view()).record
        return record.steps and record.steps["count"].status == "completed" and record.status == "waiting"

    await until(polled, timeout=150)  # An untuned server takes a second over each timer.
    history = await project.runs.client.get_workflow_handle(handle.id).fetch_history()
    assert history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    assert ((await project.decide(handle.id, "approve")).status, called(ledger, "create")) == ("completed", [1, 2])


async def test_a_decision_is_heard_at_any_moment_of_a_sub_flows_restarts(project, ledger, monkeypatch):
    monkeypatch.setattr(f"{TUNING}.long_history", 40)
    guarded = {"connection": ledger.connection()}
    project.write(flow(ledger, *(create(f"asks{n}", n) | guarded for n in range(4))), "inner")
    project.write(flow(None, sub_flow("deeper", "inner")), "middle")
    poll = value("spin", n=1) | {"repeat": {"until": False, "every": "5ms", "max": 10_000}, "needs": []}
    handle = await project.start(flow(None, sub_flow("sub", "middle"), poll))
    decided, gone = set(), set()

    async def has_ended():
        record = (await handle.view()).record
        shown = {wait.id for wait in record.waiting}
        assert not shown & gone
        gone.update(decided - shown)  # A decision is a signal, so its wait is shown until the worker has had it.
        for name in shown - decided:
            decided.add((await handle.decide(Decision(action="approve", id=name))).id)
        return record.steps and record.steps["sub"].status == "completed"

    await until(has_ended, timeout=150)
    await handle.cancel()
    await handle.wait()
    assert called(ledger, "create") == list(range(4))


async def test_sub_flows_that_are_suspended_again_and_again_lose_no_decision_and_repeat_no_write(
    project, ledger, monkeypatch
):
    monkeypatch.setattr(f"{TUNING}.long_history", 40)
    monkeypatch.setattr(f"{TUNING}.longest_history", 60)
    monkeypatch.setattr("chainstay.workflows.interpreter._CHILD_PATIENCE", 0.05)
    guarded = {"connection": ledger.connection()}
    nap = {"id": "nap", "type": "wait", "duration": "300ms"}
    project.write(
        flow(ledger, create("a", "{{ input.id }}"), nap, create("b", "{{ input.id | int + 50 }}") | guarded), "inner"
    )
    record = await project.run(
        flow(None, sub_flow("sub", "inner", for_each="{{ rows }}", input="{{ row }}", concurrency=3)), rows=ids(8)
    )
    while record.waiting:
        record = await project.decide(record.id, "approve", id=record.waiting[0].id)
    assert (record.output["succeeded"], called(ledger, "create")) == (8, [*range(8), *range(50, 58)])


@pytest.mark.parametrize("fault", [RuntimeError("injected"), asyncio.CancelledError()], ids=["error", "cancel"])
async def test_a_fault_in_the_walk_never_completes_the_run(project, ledger, monkeypatch, fault):
    attempt = GraphWalk._attempt

    async def broken(self, unit):
        if unit.step.id == "b":
            raise fault
        return await attempt(self, unit)

    with monkeypatch.context() as patch:
        patch.setattr(GraphWalk, "_attempt", broken)
        record = await project.run(flow(ledger, create("a", 1), create("b", 2)))
    assert (record.status, record.error.code, record.error.step) == ("failed", "internal", "b")
    assert ((await project.retry(record.id)).status, called(ledger, "create")) == ("completed", [1, 2])


async def test_other_numbers_and_a_stricter_validator_break_no_replay(project, ledger, monkeypatch):
    poll = value("count", n="{{ (previous.n or 0) + 1 }}") | {"repeat": {"until": "result.n == 30"}}
    record = await project.run(flow(ledger, poll, call("ask", "ask")))
    await project.runs.client.get_workflow_handle(record.id).signal(
        "decide", {"action": "answer", "value": {"region": "mars"}}
    )
    await asyncio.sleep(0.5)
    assert (await project.wait(record.id)).waiting == record.waiting
    assert (await project.decide(record.id, "answer", value={"region": "eu"})).output["result"]["region"] == "eu"
    history = await project.runs.client.get_workflow_handle(record.id).fetch_history()
    for name in ("long_history", "longest_history", "memo_bytes"):
        monkeypatch.setattr(f"{TUNING}.{name}", 5)
    monkeypatch.setattr(Schema, "convert", None)
    replayer = Replayer(workflows=[], plugins=[ChainstayPlugin(project.settings)])
    assert (await replayer.replay_workflow(WorkflowHistory(record.id, history.events))).replay_failure is None
