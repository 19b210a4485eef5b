"""What reaches a server and what comes back, on every transport and in both eras of the protocol."""
# ruff: noqa: F811

import asyncio

import pytest

from chainstay import limits
from chainstay.clients.mcp import session as session_module
from chainstay.errors import ChainstayError, QuestionError
from tests.support.pools import KINDS, eventually, pool, start  # noqa: F401

every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
async def test_calls_arrive_as_given_and_results_come_back_whole(pool, start, kind):
    server = start(kind)
    session = await pool.session(server.endpoint())
    assert session.stateless == kind.endswith("stateless")
    assert await pool.session(server.endpoint()) is session

    listings = await asyncio.gather(*(session.tools() for _ in range(5)))
    assert [each["start"] for each in server.events("list")] == [0, 10]
    assert listings[0]["governed"]["annotations"]["cesteral"] == {"kind": "write"}

    arguments = {"note": None, "zip": "00501", "n": 2**70, "q": {"a": {"b": None}}, "tags": ["é\n\u2028", 1.5]}
    result = await session.call_tool("inspect", arguments, meta={"chainstay/key": "k"})
    assert result["structuredContent"]["n"] == 2**70
    assert server.calls()[0]["arguments"] == arguments
    assert server.calls()[0]["meta"]["chainstay/key"] == "k"

    assert (await session.call_tool("fail", {"message": "quota"}))["isError"] is True
    blocks = (await session.call_tool("blocks", {}))["content"]
    assert [block["type"] for block in blocks] == ["text", "image", "resource_link"]
    assert (await session.read_resource("ledger://é"))["contents"][0]["text"] == "text of ledger://é"
    assert (await session.get_prompt("hi", {"a": "b"}))["messages"][0]["content"]["text"] == 'hi {"a": "b"}'
    assert len((await session.call_tool("big", {"size": 20 * limits.MB}))["content"][0]["text"]) == 20 * limits.MB

    seen = []
    await session.call_tool("progress", {"steps": 2}, on_progress=lambda *each: seen.append(each))
    assert seen == [(1, 2, "step 1"), (2, 2, "step 2")]


@every_kind
async def test_cancelling_reaches_the_server_and_spares_other_calls(pool, start, kind):
    server = start(kind)
    session = await pool.session(server.endpoint())
    server.fault(hold=True)
    doomed, spared = (asyncio.create_task(session.call_tool("create", {"id": id})) for id in (1, 2))
    await eventually(lambda: len(server.calls()) == 2)
    doomed.cancel()
    await eventually(lambda: server.events("cancelled"))
    server.clear_faults()
    assert (await spared)["structuredContent"] == {"id": 2}
    assert [each["arguments"] for each in server.events("cancelled")] == [{"id": 1}]


@every_kind
async def test_a_reply_past_the_limit_is_too_large(pool, start, kind, monkeypatch):
    monkeypatch.setattr(limits, "RESULT_BYTES", 100_000)
    server = start(kind)
    session = await pool.session(server.endpoint())
    with pytest.raises(ChainstayError) as caught:
        await session.call_tool("big", {"size": 900_000})
    assert caught.value.code == "too_large"
    assert (await session.call_tool("get", {"id": 1}))["structuredContent"]["id"] == 1
    assert len(server.calls("big")) == 1


@every_kind
async def test_a_question_waits_for_its_answer(pool, start, kind):
    session = await pool.session(start(kind).endpoint())
    questions = []
    for id in (1, 2):
        with pytest.raises(QuestionError, match=f"Which region for {id}") as caught:
            await session.call_tool("ask", {"id": id})
        questions.append(caught.value)
    assert questions[0].live != session.stateless
    assert questions[0].schema["required"] == ["region"]
    declined = await session.call_tool("ask", {"id": 2}, resume=(questions[1].state, {"action": "decline"}))
    assert declined["structuredContent"] == {"id": 2, "action": "decline"}
    answer = {"action": "accept", "content": {"region": "eu"}}
    accepted = await session.call_tool("ask", {"id": 1}, resume=(questions[0].state, answer))
    assert accepted["structuredContent"] == {"id": 1, "action": "accept", "region": "eu", "tier": "basic"}


@pytest.mark.parametrize("kind", ["http", "http-stateless"])
async def test_300_calls_are_in_flight_at_once_and_connections_are_kept(pool, start, kind):
    server = start(kind)
    session = await pool.session(server.endpoint())
    for id in range(20):
        await session.call_tool("get", {"id": id})
    assert len({call["port"] for call in server.calls()}) < 10
    server.fault(hold=True)
    calls = asyncio.gather(*(session.call_tool("create", {"id": id}) for id in range(300)))
    await eventually(lambda: len(server.calls("create")) == 300)
    server.clear_faults()
    assert [each["structuredContent"]["id"] for each in await calls] == list(range(300))


@pytest.mark.parametrize("kind", ["http", "http-stateless"])
async def test_plain_json_replies_are_read_up_to_the_limit(pool, start, kind, monkeypatch):
    session = await pool.session(start(kind, json_replies=True).endpoint())
    assert len((await session.call_tool("big", {"size": 20 * limits.MB}))["content"][0]["text"]) == 20 * limits.MB
    monkeypatch.setattr(limits, "RESULT_BYTES", 100_000)
    with pytest.raises(ChainstayError, match="over the limit"):
        await session.call_tool("big", {"size": 900_000})


async def test_a_stream_left_open_delays_nothing(pool, start):
    server = start("http")
    server.fault(linger=True)
    session = await pool.session(server.endpoint())
    for id in range(10):
        assert (await session.call_tool("get", {"id": id}))["structuredContent"]["id"] == id


async def test_a_changed_list_is_picked_up_and_unchanged_tools_stay_the_same_objects(pool, start, monkeypatch):
    server = start("http-stateless")
    session = await pool.session(server.endpoint())
    before = await session.tools()
    assert await session.tools(refresh=True) is before
    server.fault(add_tool="extra")
    server.fault(tool="get", rename={"id": "key"})
    monkeypatch.setattr(session_module, "TOOLS_SECONDS", 0)
    after = await session.tools()
    assert "extra" in after
    assert after["get"]["inputSchema"]["required"] == ["key"]
    assert after["echo"] is before["echo"]
