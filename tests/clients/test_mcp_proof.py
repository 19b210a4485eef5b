"""A write counts as not made only on proof. The server's own ledger judges."""
# ruff: noqa: F811

import asyncio
import time

import pytest

from chainstay.clients.http import Http
from chainstay.clients.mcp import remote
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.errors import ChainstayError, LoginNeededError, NoAnswerError, NotRunError, UnprovenError
from tests.support import npm
from tests.support.pools import pool, start  # noqa: F401
from tests.support.scripted_server import error, result, scripted

PROGRESS = (
    'data: {"jsonrpc": "2.0", "method": "notifications/progress", "params": {"progressToken": $ID, "progress": 1}}'
)
SAMPLING = 'data: {"jsonrpc": "2.0", "id": "s", "method": "sampling/createMessage"}'
EVENTS = "text/event-stream"


def flagged(text):
    return result(isError=True, content=[{"type": "text", "text": text}])


async def connect(pool, server):
    return await pool.session(Endpoint("odd", "streamable_http", server.url))


async def failure(awaitable):
    with pytest.raises(ChainstayError) as caught:
        await awaitable
    return caught.value


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        ({"reply": error(-32602)}, ChainstayError),
        ({"reply": error(-32601)}, ChainstayError),
        ({"reply": error(-32602), "status": 400}, ChainstayError),
        ({"reply": "", "status": 415}, ChainstayError),
        ({"reply": "", "status": 429}, NotRunError),
        ({"reply": "", "status": 403, "headers": {"retry-after": "3"}}, NotRunError),
        ({"reply": error(-32001, "Request timed out")}, UnprovenError),
        ({"reply": error(-32000, "Session not found")}, UnprovenError),
        ({"reply": error(-32603, "Unknown tool: upstream")}, UnprovenError),
        ({"reply": error("E_FAIL")}, UnprovenError),
        ({"reply": error(-32602, "Invalid tools/call result: bad block")}, UnprovenError),
        ({"reply": error(-32602, "Invalid request parameters", data="")}, UnprovenError),
        ({"reply": f"{PROGRESS}\n\ndata: {error(-32602)}\n\n", "type": EVENTS}, UnprovenError),
        ({"reply": f"{SAMPLING}\n\ndata: {error(-32601)}\n\n", "type": EVENTS}, UnprovenError),
        ({"reply": flagged("MCP error -32001: Request timed out")}, UnprovenError),
        ({"reply": flagged("MCP error -32602: Output validation error: no id")}, UnprovenError),
        ({"reply": result(resultType="deferred")}, UnprovenError),
        ({"reply": result(task={"taskId": "t"})}, UnprovenError),
        ({"reply": "session_id is not valid", "status": 400}, UnprovenError),
        ({"reply": error(-32000, "Server not initialized"), "status": 400}, UnprovenError),
        ({"reply": error(-32600, "Missing session ID"), "status": 400}, UnprovenError),
        ({"reply": error(-32603, "No such page"), "status": 404}, UnprovenError),
        ({"reply": "", "status": 409}, UnprovenError),
        ({"reply": "", "status": 499}, UnprovenError),
        ({"reply": "", "status": 303, "headers": {"location": "/done"}}, UnprovenError),
        ({"reply": "No valid session ID", "status": 400, "then_forget": True}, NoAnswerError),
        ({"reply": error(429, "slow down")}, NoAnswerError),
        ({"reply": "Rate limit exceeded", "status": 400}, NoAnswerError),
        ({"reply": "", "status": 202}, NoAnswerError),
    ],
)
@pytest.mark.parametrize("stateless", [False, True])
async def test_what_an_answer_proves(pool, answer, kind, stateless):
    kind = UnprovenError if stateless and "then_forget" in answer else kind  # It has no session to forget.
    async with scripted(stateless=stateless) as server:
        session = await connect(pool, server)
        assert type(await failure(session.call_tool("write", answer, on_progress=lambda *_: None))) is kind
        assert len(server.calls) == 1
        await session.call_tool("write", {})
        assert len(server.calls) == 2


async def test_a_login_that_fails_while_a_write_is_under_way_does_not_prove_it_unsent(pool, monkeypatch):
    def expired(request):
        raise LoginNeededError("Log in again.")

    async with scripted(stateless=True) as server:
        session = await connect(pool, server)
        await session.tools()
        remote = session.connection._transport

        async def meanwhile(*arguments, request=remote.wire.request):
            remote.auth = expired
            return await request(*arguments)

        monkeypatch.setattr(remote.wire, "request", meanwhile)
        assert type(await failure(session.call_tool("write", {"status": 502}))) is NoAnswerError
        assert len(server.calls) == 1


@pytest.mark.parametrize("kind", ["http", "http-stateless", "sse"])
async def test_a_400_about_the_session_after_a_write_is_not_sent_again(pool, start, kind):
    server = start(kind)
    server.fault(status=400, ran=True, body="Invalid session_id: session expired")
    session = await pool.session(server.endpoint())
    assert type(await failure(session.call_tool("create", {"id": 1}))) is UnprovenError
    assert len(server.calls()) == 1


@pytest.mark.parametrize("read_only", [True, False])
@pytest.mark.parametrize("status", [400, 404])
async def test_a_session_lost_while_idle_is_replaced(pool, monkeypatch, status, read_only):
    async with scripted(lost_status=status) as server:
        session = await connect(pool, server)
        server.sessions.clear()
        monkeypatch.setattr(remote, "TRUST_SECONDS", 0.5)
        await asyncio.sleep(0.6)
        await asyncio.gather(*(session.call_tool("any", {"n": n}, read_only=read_only) for n in range(10)))
        assert sorted(each["n"] for each in server.calls) == list(range(10))
        assert server.methods.count("initialize") == 2


async def test_a_stateless_server_that_is_replaced_by_an_older_one(pool, start):
    server = start("http-stateless")
    session = await pool.session(server.endpoint())
    await session.tools()
    server.command.append("--handshake")
    await asyncio.to_thread(server.restart)
    assert (await session.call_tool("get", {"id": 1}, read_only=True))["structuredContent"]["id"] == 1
    assert not session.stateless


async def test_a_server_that_refuses_pings_keeps_its_session(pool, monkeypatch):
    monkeypatch.setattr(remote, "TRUST_SECONDS", 0)
    async with scripted(refuses_ping=True) as server:
        await (await connect(pool, server)).call_tool("write", {})
        assert (len(server.calls), server.methods.count("ping"), server.methods.count("initialize")) == (1, 1, 1)


@pytest.mark.parametrize("read_only", [True, False])
async def test_server_everything_takes_reads_and_writes_after_a_restart(pool, read_only):
    with npm.everything() as server:
        session = await connect(pool, server)
        await asyncio.to_thread(server.restart)
        calls = (session.call_tool("echo", {"message": str(n)}, read_only=read_only) for n in range(5))
        assert [each["content"][0]["text"] for each in await asyncio.gather(*calls)] == [f"Echo: {n}" for n in range(5)]


@pytest.fixture(params=["mcp", "http"])
async def writer(request, pool):
    http = Http()

    async def write(server):
        if request.param == "http":
            return await http.request("POST", f"{server.origin}/plain", {}, "x")
        return await (await connect(pool, server)).call_tool("write", {})

    yield write
    await http.close()


async def test_no_write_is_lost_to_a_server_that_closes_idle_connections(writer):
    async def paced(seconds):
        async with scripted(idle=seconds) as server:
            for pause in (0, seconds, seconds):
                await asyncio.sleep(pause)
                await writer(server)
            return len(server.calls)

    assert await asyncio.gather(*map(paced, (0.5, 1, 2))) == [3, 3, 3]


@pytest.mark.parametrize("stateless", [False, True])
async def test_a_read_that_meets_a_closing_connection_goes_again(pool, stateless):
    async with scripted(idle=0.3, stateless=stateless) as server:
        session = await connect(pool, server)
        await asyncio.sleep(0.3)
        assert await session.tools() == {}
        await asyncio.sleep(0.3)
        await session.call_tool("read", {}, read_only=True)
        assert len(server.calls) == 1


async def test_a_connection_that_closed_unnoticed_is_not_used(writer):
    async with scripted() as server:
        await writer(server)
        for each in server.writers:
            each.get_extra_info("socket").shutdown(1)
        time.sleep(0.01)  # The event loop must not get to see it.
        await writer(server)
        assert len(server.calls) == 2


async def test_writes_in_quick_succession_keep_their_connections(writer):
    async with scripted() as server:
        for _ in range(100):
            await writer(server)
        assert len(server.writers) < 15
        assert server.methods.count("ping") < 5
