"""Whose session a call gets, how many there are, and how they end."""
# ruff: noqa: F811

import asyncio
import json
import os
import sys

import pytest
import uvloop

from chainstay.clients.mcp import pool as pool_module
from chainstay.clients.mcp import slots
from chainstay.clients.mcp.child import _given_to
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.pool import Pool
from chainstay.errors import ChainstayError, NoAnswerError, NotRunError, QuestionError
from tests.support import npm
from tests.support.pools import eventually, pool, start  # noqa: F401
from tests.support.servers import is_running

ANSWER = {"action": "accept", "content": {"region": "eu"}}
WORKER = """
import asyncio, json, pathlib, sys
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.pool import Pool

async def main():
    pool = Pool(pathlib.Path(sys.argv[1]), print)
    session = await pool.session(Endpoint("local", "stdio", command=sys.argv[2], args=tuple(sys.argv[3:])))
    print(json.dumps((await session.call_tool("spawn", {}))["structuredContent"]["pids"]), flush=True)
    await asyncio.sleep(60)

asyncio.run(main())
"""


async def count(pool, endpoint, owner):
    return (await (await pool.session(endpoint, owner)).call_tool("count", {}))["structuredContent"]["count"]


async def question(session, id):
    with pytest.raises(QuestionError) as caught:
        await session.call_tool("ask", {"id": id})
    return caught.value


@pytest.mark.parametrize("kind", ["stdio", "http", "sse"])
async def test_each_run_sees_only_its_own_state(pool, start, kind):
    endpoint = start(kind).endpoint()
    assert [await count(pool, endpoint, owner) for owner in ("a", "b", "a", None)] == [1, 1, 2, 1]
    session = await pool.session(endpoint, "a")
    await pool.release("a")
    assert (pool.holds("a"), pool.holds("b"), pool.take_losses("b")) == (False, True, [])
    with pytest.raises(NotRunError):
        await session.call_tool("count", {})


async def test_concurrent_callers_share_one_child_with_a_bare_environment(pool, start, monkeypatch):
    monkeypatch.setenv("WORKER_SECRET", "canary")
    server = start("stdio")
    sessions = await asyncio.gather(*(pool.session(server.endpoint(env=(("GIVEN", "1"),))) for _ in range(20)))
    environment = (await sessions[0].call_tool("environment", {}))["structuredContent"]
    assert (environment["GIVEN"], "WORKER_SECRET" in environment, "PATH" in environment) == ("1", False, True)
    assert len(server.pids()) == 1


async def test_a_full_endpoint_waits_for_a_slot_and_then_evicts_the_longest_idle(pool, start, monkeypatch):
    server = start("stdio")
    endpoint = server.endpoint(max_sessions=2)
    monkeypatch.setattr(slots, "PATIENCE_SECONDS", 60)
    await asyncio.gather(count(pool, endpoint, "a"), count(pool, endpoint, "b"))
    waiting = asyncio.create_task(count(pool, endpoint, "c"))
    await asyncio.sleep(0.2)
    assert not waiting.done()
    await pool.release("a")
    assert await waiting == 1

    monkeypatch.setattr(slots, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(slots, "IDLE_SECONDS", 0)
    assert await count(pool, endpoint, "d") == 1
    assert [await count(pool, endpoint, owner) for owner in "cb"] == [2, 1]
    assert [pool.take_losses(owner) for owner in "bbc"] == [["ledger"], [], []]
    assert sum(map(is_running, server.pids())) == 2


async def test_idle_shared_sessions_are_closed(pool, start, monkeypatch):
    monkeypatch.setattr(pool_module, "SHARED_IDLE_SECONDS", 0.3)
    server = start("stdio")
    assert [await count(pool, server.endpoint(), owner) for owner in ("run", None)] == [1, 1]
    await eventually(lambda: not is_running(server.pids()[1]))
    assert await count(pool, server.endpoint(), "run") == 2


async def test_an_expired_session_is_reopened_unseen_for_every_call_in_flight(pool, start):
    server = start("http")
    session = await pool.session(server.endpoint(max_sessions=1), "run")
    server.restart()
    await asyncio.gather(*(session.call_tool("create", {"id": id}) for id in range(20)))
    assert sorted(call["arguments"]["id"] for call in server.calls()) == list(range(20))
    assert pool.take_losses("run") == ["ledger"]


@pytest.mark.parametrize("transport", ["streamable_http", "sse"])
async def test_server_everything_before_and_after_a_restart(pool, transport):
    with npm.everything(transport) as server:
        session = await pool.session(Endpoint("everything", transport, server.url))
        assert (await session.tools())["echo"]["annotations"]["readOnlyHint"] is True
        await asyncio.to_thread(server.restart)
        assert (await session.call_tool("echo", {"message": "hi"}))["content"][0]["text"] == "Echo: hi"

        started = asyncio.Event()
        arguments = {"duration": 60, "steps": 600}
        call = session.call_tool("trigger-long-running-operation", arguments, on_progress=lambda *_: started.set())
        task = asyncio.create_task(call)
        await started.wait()
        server.kill()
        with pytest.raises(NoAnswerError):
            await task


async def test_server_everything_over_stdio_announces_a_tool_and_asks_a_question(pool):
    command, *args = npm.everything_command()
    session = await pool.session(Endpoint("everything", "stdio", command=command, args=tuple(args)))
    await eventually(lambda: session.connection.tool_changes)
    assert "trigger-elicitation-request" in await session.tools()
    with pytest.raises(QuestionError) as caught:
        await session.call_tool("trigger-elicitation-request", {})
    answer = {"action": "accept", "content": {"name": "canary"}}
    result = await session.call_tool("trigger-elicitation-request", {}, resume=(caught.value.state, answer))
    assert "canary" in json.dumps(result)


async def test_nothing_outlives_a_killed_worker(start, tmp_path):
    server = start("stdio")
    worker = await asyncio.create_subprocess_exec(
        sys.executable, "-c", WORKER, tmp_path, *server.command, stdout=asyncio.subprocess.PIPE
    )
    pids = json.loads(await worker.stdout.readline()) + server.pids()
    assert [is_running(pid) for pid in pids] == [True] * 3
    worker.kill()
    await worker.wait()
    await eventually(lambda: not any(map(is_running, pids)), seconds=10)


async def test_nothing_outlives_a_closed_pool(pool, start):
    server = start("stdio")
    session = await pool.session(server.endpoint())
    pids = (await session.call_tool("spawn", {}))["structuredContent"]["pids"] + server.pids()
    call = asyncio.create_task(session.call_tool("slow", {"seconds": 60}))
    await eventually(lambda: server.calls("slow"))
    await pool.close()
    with pytest.raises(NoAnswerError):
        await call
    await eventually(lambda: not any(map(is_running, pids)), seconds=10)


async def test_a_stateless_question_resumes_in_another_pool(pool, start, tmp_path):
    endpoint = start("http-stateless").endpoint()
    first = Pool(tmp_path, print)
    state = json.dumps((await question(await first.session(endpoint), 1)).state)
    await first.close()
    result = await (await pool.session(endpoint)).call_tool("ask", {"id": 1}, resume=(json.loads(state), ANSWER))
    assert result["structuredContent"]["region"] == "eu"


async def test_a_live_question_ends_with_its_session(pool, start):
    server = start("http")
    asked = await question(await pool.session(server.endpoint(), "run"), 1)
    await pool.release("run")
    await eventually(lambda: server.events("cancelled"))
    with pytest.raises(NoAnswerError):
        await (await pool.session(server.endpoint(), "run")).call_tool("ask", {"id": 1}, resume=(asked.state, ANSWER))
    assert len(server.calls()) == 1


async def test_questions_asked_at_once_over_http_reach_their_own_calls(pool, start):
    session = await pool.session(start("http").endpoint())
    asked = await asyncio.gather(*(question(session, id) for id in range(5)))
    assert [each.message for each in asked] == [f"Which region for {id}?" for id in range(5)]


async def test_on_one_stream_a_question_is_never_given_to_the_wrong_call(pool, start):
    session = await pool.session(start("stdio").endpoint())
    slow, asked = await asyncio.gather(session.call_tool("slow", {"seconds": 0.3}), question(session, 1))
    assert (slow["structuredContent"], asked.message) == ({"seconds": 0.3}, "Which region for 1?")
    for error in await asyncio.gather(*(session.call_tool("ask", {"id": id}) for id in (2, 3)), return_exceptions=True):
        assert isinstance(error, ChainstayError)
        assert "concurrency: 1" in error.message


def test_on_uvloop_a_pipe_is_closed_by_the_loop_alone():
    async def read_and_close():
        loop = asyncio.get_running_loop()
        readable, writable = os.pipe()
        given = _given_to(loop, os.fdopen(readable, "rb"))
        transport, _ = await loop.connect_read_pipe(asyncio.Protocol, given)
        transport.close()
        await asyncio.sleep(0.05)
        with pytest.raises(BrokenPipeError):
            os.write(writable, b"x")
        os.close(writable)
        return given.closefd

    owns_the_number = uvloop.run(read_and_close())
    assert not owns_the_number
