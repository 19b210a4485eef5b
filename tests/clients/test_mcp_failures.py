"""Each failure gets the class that says whether its call may have run."""
# ruff: noqa: F811

import asyncio
import os
import sys
from dataclasses import replace

import pytest

from chainstay.clients.mcp import peer
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.stall import has_stalled
from chainstay.errors import ChainstayError, NoAnswerError, NotRunError, UnprovenError
from tests.support.pools import KINDS, eventually, pool, start  # noqa: F401
from tests.support.servers import Ledger, free_port

HTTP = ["http", "http-stateless", "sse"]


async def failure(awaitable):
    with pytest.raises(ChainstayError) as caught:
        await awaitable
    return caught.value


def verdict(error):
    return type(error), error.code


@pytest.mark.parametrize("kind", HTTP)
async def test_http_statuses(pool, start, kind):
    server = start(kind)
    session = await pool.session(server.endpoint())
    expected = {
        429: (NotRunError, "rate_limited"),
        500: (NoAnswerError, "connection"),
        503: (NoAnswerError, "connection"),
        401: (ChainstayError, "auth"),
        403: (ChainstayError, "auth"),
        400: (UnprovenError, "connection"),
        413: (ChainstayError, "too_large"),
    }
    for status in expected:
        wait = {} if status == 403 else {"retry_after": 7}
        server.fault(status=status, where={"id": status}, body="not today", **wait)
    errors = await asyncio.gather(*(failure(session.call_tool("create", {"id": status})) for status in expected))
    for (status, wanted), error in zip(expected.items(), errors, strict=True):
        assert verdict(error) == wanted
        assert f"HTTP {status}" in error.message
        assert "not today" in error.message
        assert getattr(error, "retry_after", 7) == 7
    assert len(server.events("refused")) == len(expected)
    assert (await session.call_tool("create", {"id": 1}))["structuredContent"] == {"id": 1}


@pytest.mark.parametrize("kind", KINDS)
async def test_only_a_refusing_code_is_definite_and_a_death_is_not(pool, start, kind):
    server = start(kind)
    session = await pool.session(server.endpoint())
    assert verdict(await failure(session.call_tool("nope", {}))) == (ChainstayError, "unknown_tool")
    assert verdict(await failure(session.call_tool("echo", {"text": "\ud800"}))) == (
        ChainstayError,
        "invalid_arguments",
    )
    unproven = dict.fromkeys((-32603, -32000, -32001, -32700, 500), (UnprovenError, "tool_error"))
    for id, wanted in (unproven | {-32602: (ChainstayError, "invalid_arguments")}).items():
        server.fault(rpc_error=id, where={"id": id})
        assert verdict(await failure(session.call_tool("get", {"id": id}))) == wanted

    server.fault(exit=True, times=1)
    assert verdict(await failure(session.call_tool("create", {"id": 1}))) == (NoAnswerError, "connection")
    if server.process:
        server.process.wait()
        error = await failure(session.call_tool("create", {"id": 2}))
        assert verdict(error) == (NotRunError, "connection")
        assert "refused" in error.message
        server.restart()
    await session.call_tool("create", {"id": 3})
    assert [call["arguments"]["id"] for call in server.calls("create")] == [1, 3]


@pytest.mark.parametrize("kind", ["stdio", "http", "http-stateless"])
async def test_an_unreadable_reply_leaves_the_outcome_unknown(pool, start, kind):
    server = start(kind)
    server.fault(garble=True, times=1)
    session = await pool.session(server.endpoint())
    assert verdict(await failure(session.call_tool("create", {"id": 1}))) == (NoAnswerError, "connection")
    await session.call_tool("create", {"id": 2})
    assert len(server.calls()) == 2


@pytest.mark.parametrize("kind", HTTP)
async def test_connecting_fails_without_showing_the_address_or_token(pool, start, kind, capfd):
    good = start(kind, token="right").endpoint()
    errors = [
        await failure(pool.session(replace(good, **change)))
        for change in (
            {"headers": (("Authorization", "Bearer canary"),), "url": f"{good.url}?key=canary"},
            {"url": f"http://me:canary@127.0.0.1:{free_port()}/canary"},
            {"headers": (("Authorization", "Bearer canary\r\nX: y"),)},
            {"url": "canary"},
            {"url": "http://[canary"},
        )
    ]
    definite = (ChainstayError, "connection")
    assert [verdict(each) for each in errors] == [
        (ChainstayError, "auth"),
        (NotRunError, "connection"),
        *[definite] * 3,
    ]
    assert "canary" not in repr(errors)
    assert await (await pool.session(good)).tools()
    assert capfd.readouterr() == ("", "")


async def test_a_wrong_path_names_the_settings(pool, start):
    good = start("http").endpoint()
    error = await failure(pool.session(replace(good, url=f"{good.url}-canary")))
    assert verdict(error) == (ChainstayError, "connection")
    assert "HTTP 404" in error.message
    assert "`transport`" in error.message
    assert await (await pool.session(replace(good, url=f"{good.url}/"))).tools()  # Redirected within its origin.


@pytest.mark.parametrize("transport", ["streamable_http", "sse"])
async def test_a_silent_server_times_out(pool, transport):
    held = []
    async with await asyncio.start_server(lambda _, writer: held.append(writer), "127.0.0.1") as silent:
        url = f"http://127.0.0.1:{silent.sockets[0].getsockname()[1]}"
        error = await failure(pool.session(Endpoint("mute", transport, url, timeout=0.4)))
        for writer in held:
            writer.close()
    assert verdict(error) == (NotRunError, "connection")
    assert "within 0.4 s" in error.message


async def test_a_child_that_cannot_start_says_why(pool, capfd):
    missing = await failure(pool.session(Endpoint("local", "stdio", command="no-such-program")))
    assert verdict(missing) == (ChainstayError, "connection")
    assert "no-such-program" in missing.message
    crashed = await failure(
        pool.session(Endpoint("local", "stdio", command="sh", args=("-c", "echo no key >&2; exit 3")))
    )
    assert verdict(crashed) == (NotRunError, "connection")
    assert "status 3" in crashed.message
    assert crashed.message.endswith("no key")
    mute = Endpoint("local", "stdio", command="sh", args=("-c", "echo waiting >&2; sleep 30"), timeout=1)
    assert (await failure(pool.session(mute))).message.endswith("waiting")
    assert capfd.readouterr() == ("", "")


async def test_a_child_that_died_between_calls_is_replaced(pool, start):
    server = start("stdio")
    session = await pool.session(server.endpoint())
    os.kill(server.pids()[0], 9)
    await eventually(lambda: not session.connection.usable)
    assert (await session.call_tool("create", {"id": 1}))["structuredContent"] == {"id": 1}


@pytest.mark.parametrize(
    ("kind", "prelude"),
    [
        ("stdio", "echo 'Listening {\"id\": 1}'; echo"),  # It logs to standard output.
        ("stdio", "read -r probe"),  # It ignores what it does not know.
        ("stdio", 'test -e "$SEEN" || { touch "$SEEN"; read -r probe; exit 1; }'),  # It crashes on that.
        ("stdio-stateless", "sleep 0.5"),  # It starts too slowly for the probe.
    ],
)
async def test_awkward_children_connect(pool, start, kind, prelude, monkeypatch, tmp_path):
    monkeypatch.setattr(peer, "PROBE_SECONDS", 0.3)
    args = ("-c", f'{prelude}; exec "$@"', "sh", sys.executable, *start(kind).command[1:])
    session = await pool.session(Endpoint("odd", "stdio", command="sh", args=args, env=(("SEEN", f"{tmp_path}/seen"),)))
    assert session.stateless == kind.endswith("stateless")
    assert (await session.call_tool("get", {"id": 1}))["structuredContent"]["id"] == 1


@pytest.mark.parametrize("transport", ["stdio", "streamable_http", "sse"])
async def test_a_call_is_not_written_after_a_stall(pool, tmp_path, transport):
    with Ledger(tmp_path, transport) as server:
        session = await pool.session(server.endpoint())
        guard = has_stalled.set(lambda: True)
        with pytest.raises(NotRunError):
            await session.call_tool("create", {"id": 1})
        has_stalled.reset(guard)
        await (await pool.session(server.endpoint())).call_tool("create", {"id": 2})
        assert [call["arguments"] for call in server.calls()] == [{"id": 2}]
