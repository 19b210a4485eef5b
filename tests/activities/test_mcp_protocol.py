"""Questions, progress, changing tool lists, large results, and servers that hang or die."""

import asyncio

import pytest

from chainstay import limits
from chainstay.errors import ChainstayError
from tests.support.flows import call, each, flow, ids, value
from tests.support.project import until
from tests.support.servers import Ledger


async def test_a_stateless_servers_question_outlasts_the_worker(idle_project, ledger):
    project = idle_project
    async with project.worker():
        asked = await project.run(flow(ledger, call("a", "ask")))
    wait = asked.waiting[0]
    assert (wait.kind, wait.answer_schema["required"], "Which region?" in wait.message) == (
        "question",
        ["region"],
        True,
    )
    async with project.worker():
        with pytest.raises(ChainstayError, match=r"region.*eu"):
            await project.decide(asked.id, "answer", value={"region": "mars"})
        record = await project.decide(asked.id, "answer", value={"region": "eu"})
    assert record.output["result"] == {"action": "accept", "region": "eu", "tier": "basic"}


@pytest.mark.parametrize("session", ["auto", "shared"])
async def test_a_handshake_servers_questions_hold_their_calls_open(project, stateful, session):
    async with project.worker():
        await project.connect()
        asked = await project.run(
            flow(stateful, each("a", "ask", timeout=1), connection={"session": session}), rows=ids(2)
        )
        waits = {wait.calls[0]["row"]: wait.id for wait in asked.waiting}
        await asyncio.sleep(1.1)  # A person's time is not the call's.
        with pytest.raises(ChainstayError, match="region"):
            await project.decide(asked.id, "answer", id=waits[2], value={})
        await project.decide(asked.id, "answer", id=waits[2], value={"region": "us"})
        record = await project.decide(asked.id, "deny", id=waits[1])
    assert [(row["action"], row.get("region")) for row in record.output["rows"]] == [
        ("decline", None),
        ("accept", "us"),
    ]
    assert len(stateful.calls()) == 2


async def test_a_write_whose_question_died_with_the_worker_is_not_sent_again(idle_project, stateful):
    async with idle_project.worker():
        asked = await idle_project.run(flow(stateful, call("a", "ask")))
    async with idle_project.worker():
        record = await idle_project.decide(asked.id, "answer", value={"region": "eu"})
    assert (record.error.code, len(stateful.calls())) == ("outcome_unknown", 1)


async def test_progress_shows_in_the_record(project, ledger):
    run = await project.start(flow(ledger, call("a", "progress", steps=2, seconds=60)))

    async def progress():
        step = (await run.view()).record.steps.get("a")
        return step and (step.progress or {}).get("call")

    assert await until(progress) == {"done": 1, "total": 2, "message": "step 1"}
    await run.cancel()
    await until(lambda: ledger.events("cancelled"))


async def test_a_tool_that_is_added_or_changed_is_seen_at_once(project, ledger):
    assert (await project.run(flow(ledger, call("a", "fresh")))).error.code == "unknown_tool"
    ledger.fault(add_tool="fresh")
    assert (await project.run(None)).status == "completed"
    ledger.fault(tool="get", rename={"id": "key"})
    assert (await project.run(flow(ledger, call("a", "get", key="3")))).output["result"]["key"] == 3


@pytest.mark.parametrize("transport", ["streamable_http", "sse", "stdio"])
async def test_twenty_megabytes_reach_the_next_step_and_more_than_the_limit_is_refused(
    project, tmp_path, monkeypatch, transport
):
    with Ledger(tmp_path, transport, handshake=True) as server:
        chain = flow(server, call("a", "big", size="{{ input.size }}"), value("b", n="{{ steps.a.result | length }}"))
        assert (await project.run(chain, {"size": 20_000_000})).output == {"n": 20_000_000}
        monkeypatch.setattr(limits, "RESULT_BYTES", 100_000)
        server.restart()
        assert (await project.run(None, {"size": 200_000})).error.code == "too_large"
        assert len(server.calls()) == 2


async def test_a_stream_left_open_holds_nothing_up(project, stateful):
    stateful.fault(linger=True)  # For five minutes, which is longer than a test may take.
    assert (await project.run(flow(stateful, each("a", "get", timeout=30)), rows=ids(10))).output["succeeded"] == 10


@pytest.mark.parametrize("transport", ["streamable_http", "stdio"])
async def test_a_server_that_dies_during_a_read_is_noticed_and_asked_again(project, tmp_path, transport):
    with Ledger(tmp_path, transport) as server:
        server.fault(exit=True, times=1)
        retry = {"attempts": 100, "initial_interval": 0.2, "backoff": 1}
        run = await project.start(flow(server, call("a", "get", id=1) | {"timeout": "1h", "retry": retry}))
        await until(server.calls)
        if server.process:
            await asyncio.to_thread(server.restart)
        assert (await project.wait(run.id)).output["result"]["name"] == "item 1"
        assert len(server.calls()) == 2


async def test_the_steps_timeout_is_the_only_limit_on_its_call(project, ledger):
    steps = call("long", "slow", seconds=1.2) | {"timeout": 30}, call("short", "slow_create", id=1, seconds=60)
    record = await project.run(flow(ledger, *steps, connection={"timeout": 1}))
    assert (record.steps["long"].attempts, record.error.step, record.error.code) == (1, "short", "outcome_unknown")


async def test_a_server_that_cannot_start_shows_its_last_words(project):
    project.connections({"acme": {"command": "sh", "args": ["-c", "echo no licence key >&2; exit 3"]}})
    error = (await project.run(flow(None, call("a", "create")))).error
    assert (error.code, "no licence key" in error.message) == ("connection", True)


@pytest.mark.parametrize(
    "fault",
    [
        {"rpc_error": -32001, "message": "Request timed out"},
        {"rpc_error": 429, "message": "Retry after 0 s"},
        {"status": 400, "ran": True, "body": "No such session_id"},
    ],
)
async def test_an_error_that_proves_nothing_leaves_a_write_in_doubt(project, stateful, fault):
    stateful.fault(tool="create", times=1, **fault)
    record = await project.run(flow(stateful, call("make", "create", id=1) | {"retry": {"tool_errors": True}}))
    retried = await project.retry(record.id)
    assert (record.error.code, retried.error.code, len(stateful.calls())) == ("outcome_unknown", "outcome_unknown", 1)


@pytest.mark.parametrize("fault", [{"rpc_error": 429}, {"error": "Rate limit exceeded"}])
async def test_a_read_waits_out_a_rate_limit_inside_a_reply(project, ledger, fault):
    ledger.fault(tool="get", times=1, **fault)
    record = await project.run(flow(ledger, call("look", "get", id=1)))
    assert (record.status, len(ledger.calls())) == ("completed", 2)


@pytest.mark.parametrize(("fail_when", "waits"), [(None, True), ("'exceeded' in text", True), (False, False)])
async def test_a_read_waits_out_a_rate_limit_that_is_not_flagged(project, ledger, fail_when, waits):
    said = "Error: rate limit exceeded, retry after 0.1 s"
    ledger.fault(refuse=said, flagged=False, times=1)
    record = await project.run(flow(ledger, call("a", "echo", text="hi") | {"fail_when": fail_when}))
    assert (record.steps["a"].attempts, record.output["result"] == said) == (1 + waits, not waits)
