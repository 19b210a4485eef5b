"""An answer that can be understood is understood, however the server bends the wire. Any other names the cause."""
# ruff: noqa: F811

import asyncio
import gzip
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainstay.clients.http import Http
from chainstay.clients.mcp import session as session_module
from chainstay.clients.mcp.delivery import Delivery
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.framing import Events, Lines
from chainstay.clients.mcp.messages import parse, reply_id
from chainstay.clients.mcp.replies import Replies
from chainstay.errors import ChainstayError, NoAnswerError, NotRunError, UnprovenError
from tests.support import npm, scripted_server
from tests.support.pools import pool, start  # noqa: F401
from tests.support.scripted_server import OK, error, result, scripted

EVENTS = "text/event-stream"
STDIO = Endpoint("odd", "stdio", command=sys.executable, args=("-P", scripted_server.__file__))
INDENTED = json.dumps(json.loads(OK.replace("$ID", "0")), indent=2).replace("0,", "$ID,")
BENT = [
    (OK.replace("ok", r"cut \ud83d"), "cut \ufffd"),
    (OK.replace("ok", r"\ude00 \ud83d\ude00 \\ud83d"), "\ufffd 😀 \\ud83d"),
    (OK.replace("ok", "cut \xf0\x9f"), "cut \ufffd"),
    (OK.replace("ok", "a\tb\x1b"), "a\tb\x1b"),
    (OK.replace("ok", "a\xe2\x80\xa8b"), "a\u2028b"),
    ("\xef\xbb\xbf" + OK, "ok"),
    (f"[{OK}]", "ok"),
    (f"{OK} done\0", "ok"),
    ('{"jsonrpc": "2.0", "method": "notifications/message"}' + OK, "ok"),
    (INDENTED, "ok"),
    (OK.replace("$ID", '"$ID"'), "ok"),
    (OK.replace("$ID", "$ID.0"), "ok"),
    (OK.replace('"jsonrpc": "2.0", ', ""), "ok"),
    (OK.replace('"result"', '"error": null, "took": NaN, "result"'), "ok"),
    (result(content=json.dumps({"a": "😀 \ud83d"})), r'{"a": "\ud83d\ude00 \ufffd"}'),
    (result(content="ok"), "ok"),
    (result(content={"text": "ok"}, isError="false"), "ok"),
    (result(content=[None, {"type": "text", "text": {"a": 1}}], isError=None), '{"a":1}'),
]


async def connect(pool, server, transport="streamable_http"):
    return await pool.session(Endpoint("odd", transport, server.url, timeout=5))


async def text(session, reply, **shape):
    async with asyncio.timeout(20):
        answer = await session.call_tool("any", {"reply": reply, **shape})
    assert not answer.get("isError")
    return answer["content"][0]["text"]


async def failure(awaitable):
    with pytest.raises(ChainstayError) as caught:
        await awaitable
    return caught.value


async def test_a_number_that_json_lacks_stays_as_text_and_does_not_become_null(pool):
    sent = {"a": float("nan"), "b": [float("-inf"), "NaN, Infinity"]}
    answer = await (await pool.session(STDIO)).call_tool("any", {"reply": result(structuredContent=sent)})
    assert answer["structuredContent"] == {"a": "NaN", "b": ["-Infinity", "NaN, Infinity"]}


@pytest.mark.parametrize("way", ["stdio", "json", "events", "sse", "stateless json", "stateless events"])
async def test_bent_replies_are_understood_on_every_transport(pool, way):
    async with scripted(legacy=way == "sse" and 405, stateless="stateless" in way) as server:
        transport = "sse" if way == "sse" else "streamable_http"
        session = await (pool.session(STDIO) if way == "stdio" else connect(pool, server, transport))
        for reply, wanted in BENT:
            if way.endswith("events"):
                event = "".join(f"data: {line}\n" for line in reply.split("\n"))
                assert await text(session, f"{event}\n", type=EVENTS) == wanted
            else:
                assert await text(session, reply) == wanted


@pytest.mark.parametrize("stateless", [False, True])
async def test_bent_http_responses_are_understood(pool, stateless):
    note = '{"jsonrpc": "2.0", "method": "notifications/message", "params": null}'
    async with scripted(stateless=stateless) as server:
        session = await connect(pool, server)
        for reply, shape in [
            (OK, {"type": ""}),
            (OK, {"type": "text/plain"}),
            (OK, {"type": EVENTS}),
            (OK, {"status": 202}),
            (OK.replace("$ID", "null"), {}),
            (f"{note}\n{OK}\n", {"type": "application/x-ndjson"}),
            (f"[{note}, {OK}]", {}),
            (f"event: message\ndata: {OK}\n\n", {}),
            (f"data:{OK}", {"type": EVENTS}),
            (f"data: {note}\ndata: {OK}\n\n", {"type": EVENTS}),
            (f"event: error\ndata: {OK}\n\n", {"type": EVENTS}),
            (f"event: result\rdata: {OK}\r\r", {"type": EVENTS}),
            (f"\xef\xbb\xbf: hi\r\n\r\ndata: ping\r\n\r\ndata: {{}}\r\n\r\ndata: {OK}\r\n\r\n", {"type": EVENTS}),
        ]:
            assert await text(session, reply, **shape) == "ok"
        for kind, body in (("application/json", OK), (EVENTS, f"data: {OK}\n\n")):
            packed = gzip.compress(body.replace("$ID", "null").encode()).decode("latin-1")
            assert await text(session, packed, type=kind, headers={"content-encoding": "gzip"}) == "ok"
        assert await text(session, OK.replace("ok", "café"), type="application/json; charset=iso-8859-1") == "café"


async def test_a_stateless_server_gets_the_connections_headers_its_own_cookies_and_each_call_once(pool):
    async with scripted(stateless=True) as server:
        session = await pool.session(Endpoint("odd", "streamable_http", server.url, headers=(("X-Team", "Zoë"),)))
        assert session.stateless
        for shape in ({}, {"headers": {"set-cookie": "node=7"}}, {}):
            assert await text(session, OK, **shape) == "ok"
        seen = [(each["x-team"], each["mcp-name"], each.get("cookie")) for each in server.headers[-3:]]
        assert seen == [("Zoë", "any", None), ("Zoë", "any", None), ("Zoë", "any", "node=7")]
        assert len(server.calls) == 3


async def test_a_stateless_server_gets_the_password_of_its_url(pool):
    async with scripted(stateless=True) as server:
        session = await pool.session(Endpoint("odd", "streamable_http", server.url.replace("//", "//ada:pw@")))
        assert await text(session, OK) == "ok"
        assert server.headers[-1]["authorization"] == "Basic YWRhOnB3"


async def test_a_stateless_call_follows_a_redirect_only_within_its_origin(pool):
    async with scripted(stateless=True) as server, scripted(stateless=True) as other:
        session = await connect(pool, server)
        moved = {"reply": "", "status": 307, "headers": {"location": other.url}}
        assert "redirect" in (await failure(session.call_tool("any", moved))).message
        assert (len(server.calls), other.methods) == (1, [])


async def test_stray_output_is_never_taken_for_the_reply(pool):
    session, wrong = await pool.session(STDIO), OK.replace("ok", "wrong")
    for before in (
        "Loading...",
        "\x1b[0m",
        "{\n",
        f"upstream said: {wrong}\n",
        '{"level": "info", "id": $ID, "result": {}}\n',
    ):
        assert await text(session, before + OK) == "ok"


async def test_results_in_other_shapes(pool):
    session = await pool.session(STDIO)

    async def call(**fields):
        return await session.call_tool("any", {"reply": result(**fields)})

    for fields in ({"rows": [1]}, {"toolResult": {"rows": [1]}}, {"structured_content": {"rows": [1]}}):
        assert (await call(**fields))["structuredContent"] == {"rows": [1]}
    for fields in ({"isError": "true"}, {"is_error": True}, {"content": [{"type": "error", "text": "no"}]}):
        assert (await call(**fields))["isError"] is True
    assert await call() == {"content": []}


@pytest.mark.parametrize(
    ("reply", "shape", "cause"),
    [
        (OK[:-9], {}, "its JSON is broken"),
        (OK + ', "isError": true}', {}, "its JSON is broken"),
        (OK, {"headers": {"content-encoding": "gzip"}}, "Content-Encoding"),
        ("<html>Sign in</html>", {"type": "text/html"}, "text/html with no JSON-RPC reply"),
        ('{"ok": true}', {}, "application/json with no JSON-RPC reply"),
        ("", {"status": 202}, "HTTP 202 came with no body"),
        ('{"jsonrpc": "2.0", "id": $ID, "result": "done"}', {}, "`result` is not an object"),
    ],
)
@pytest.mark.parametrize("stateless", [False, True])
async def test_what_cannot_be_understood_names_the_cause(pool, reply, shape, cause, stateless):
    async with scripted(stateless=stateless) as server:
        caught = await failure(text(await connect(pool, server), reply, **shape))
        assert (type(caught), cause in caught.message) == (NoAnswerError, True), caught.message


@pytest.mark.parametrize("stateless", [False, True])
async def test_a_rate_limit_is_one_wherever_it_is_reported(pool, stateless):
    limited = result(isError=True, content=[{"type": "text", "text": "API rate limit exceeded. Retry in 3s"}])
    async with scripted(stateless=stateless) as server:
        session = await connect(pool, server)
        for answer, wait in [
            ({"reply": error(429, data={"retryAfterSeconds": 2})}, 2),
            ({"reply": error("429", data={"retry_after_ms": 1500})}, 1.5),
            ({"reply": error(-32029, data={"retryAfter": "4"})}, 4),
            ({"reply": error(-32000, "Too many requests, try again in 2 minutes")}, 120),
            ({"reply": error(-32603, data={"status": 429})}, None),
            ({"reply": error(429), "headers": {"retry-after": "6"}}, 6),
            ({"reply": limited}, 3),
            ({"reply": error(-32000, "Quota exceeded, retry after 5 seconds")}, 5),
            ({"reply": error(-32429)}, None),
            ({"reply": error("RATE_LIMIT_EXCEEDED", "Please wait 5 seconds")}, 5),
            ({"reply": error(-32000, "ThrottlingException: Rate exceeded")}, None),
            ({"reply": error(-32000, "RESOURCE_EXHAUSTED", data={"retryDelay": "12s"})}, 12),
            ({"reply": error(-32000, data={"retry_after": 2})}, 2),
            ({"reply": error(-32000), "headers": {"retry-after": "6"}}, 6),
            ({"reply": result(isError=True, content="Request was throttled. Expected available in 3 seconds.")}, 3),
            ({"reply": result(isError=True, content="no", _meta={"status": 429})}, None),
            ({"reply": result(isError=True, structuredContent={"error": {"code": 429}})}, None),
            ({"reply": '{"error": "rate_limited", "retry_after": 3}'}, 3),
            ({"reply": "event: error\ndata: Too Many Requests\n\n", "type": EVENTS}, None),
        ]:
            caught = await failure(session.call_tool("any", answer, read_only=True))
            assert (type(caught), caught.code, caught.retry_after) == (NoAnswerError, "rate_limited", wait)
        assert (await session.call_tool("any", {"reply": limited}))["isError"]  # A write's refusal stands.
        for words in ("No invoice 429", "`rate_limit` must be a number"):
            assert (await failure(text(session, error(-32000, words)))).code == "tool_error"


@pytest.mark.parametrize(
    ("answer", "code", "wait"),
    [
        ({"status": 403, "reply": "User Rate Limit Exceeded"}, "rate_limited", None),
        (
            {"status": 403, "headers": {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "1000000001"}},
            "rate_limited",
            0,
        ),
        ({"status": 403, "headers": {"x-ratelimit-remaining": "9", "x-ratelimit-reset": "7"}}, "auth", None),
        ({"status": 429, "headers": {"ratelimit-reset": "7"}}, "rate_limited", 7),
    ],
)
@pytest.mark.parametrize("stateless", [False, True])
async def test_mcp_and_http_read_a_refusal_alike(pool, answer, code, wait, stateless):
    request = {"id": 1, "method": "tools/call", "params": {"arguments": {"reply": "no"} | answer}}
    http = Http()
    async with scripted(stateless=stateless) as server:
        session = await connect(pool, server)
        for call in (session.call_tool("any", {"reply": "no"} | answer), http.request("POST", server.url, {}, request)):
            caught = await failure(call)
            assert (caught.code, getattr(caught, "retry_after", None)) == (code, wait)
            assert isinstance(caught, NotRunError) == (code == "rate_limited")
        await http.close()


@pytest.mark.parametrize("status", [200, 400, 404, 405])
async def test_an_sse_address_needs_no_transport(pool, status):
    async with scripted(legacy=status) as server:
        assert await text(await connect(pool, server), OK) == "ok"


async def test_real_sse_servers_need_no_transport(pool, start):
    with npm.everything("sse") as everything:
        for server in (everything, start("sse")):
            session = await pool.session(Endpoint("old", "streamable_http", server.url))
            assert "echo" in await session.tools()
            assert not session.stateless


def page(*names, **fields):
    return result(tools=[{"name": name} for name in names], **fields)


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ({None: page("a", nextCursor=""), "": page("b", nextCursor="2"), "2": page("c")}, "abc"),
        ({None: page("a", nextCursor=""), "": page("a", nextCursor="")}, "a"),
        ({None: page("a", nextCursor="")}, "a"),
        ({None: page(nextCursor=0), 0: page("a", nextCursor=None)}, "a"),
        ({None: page("a", nextCursor="1"), "1": page("b", nextCursor="2"), "2": page("a", nextCursor="1")}, "ab"),
    ],
)
async def test_every_page_is_listed(pool, pages, names):
    async with scripted() as server:
        server.pages = pages
        assert "".join(await (await connect(pool, server)).tools()) == names


@pytest.mark.parametrize(("ttl", "default", "listings"), [(60_000, 0, 1), (20, 60, 2), (0, 60, 1), ("soon", 0, 2)])
async def test_a_list_is_kept_as_long_as_the_server_says(pool, monkeypatch, ttl, default, listings):
    monkeypatch.setattr(session_module, "TOOLS_SECONDS", default)
    async with scripted() as server:
        server.pages = {None: page("a", ttlMs=ttl)}
        session = await connect(pool, server)
        await session.tools()
        await asyncio.sleep(0.05)
        await session.tools()
        assert server.methods.count("tools/list") == listings


async def test_a_result_is_held_to_the_output_schema_as_it_is_now(pool, monkeypatch):
    def listing(kind):
        schema = {"type": "object", "properties": {"id": {"type": kind}}, "required": ["id"]}
        return {None: result(tools=[{"name": "any", "outputSchema": schema}])}

    monkeypatch.setattr(session_module, "RELIST_SECONDS", 0)
    async with scripted() as server:
        server.pages = listing("integer")
        session = await connect(pool, server)
        await session.tools()
        assert await text(session, result(content='{"id": 1}')) == '{"id": 1}'
        assert (await session.call_tool("any", {"reply": result(isError=True)}))["isError"]
        lettered = result(content="done", structuredContent={"id": "x"})
        for reply in (lettered, OK):
            caught = await failure(text(session, reply))
            assert (type(caught), caught.code, "outputSchema" in caught.message) == (UnprovenError, "tool_error", True)
        server.pages = {None: error(429)}
        assert type(await failure(text(session, lettered))) is UnprovenError
        server.pages = listing("string")
        assert await text(session, lettered) == "done"
        assert len(server.calls) == 6


@settings(derandomize=True)
@given(st.integers(1, 10**9), st.text(max_size=400), st.permutations(["jsonrpc", "id", "result"]))
def test_an_unusable_reply_is_traced_to_its_own_call(id, text, order):
    reply = {"jsonrpc": "2.0", "id": id, "result": {"id": 0, "content": [{"text": text * 9, "id": 0}]}}
    assert reply_id(json.dumps({key: reply[key] for key in order}).encode()) == id


@settings(derandomize=True)
@given(st.text(st.sampled_from('\ud83d\ude00\\u"d83\né😀')))
def test_only_half_characters_are_changed(text):
    wanted = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse(json.dumps({"text": text}).encode()) == [{"text": wanted}]


@settings(derandomize=True)
@given(st.text(), st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 30))
def test_an_event_is_read_wherever_the_chunks_fall(text, end, size):
    reply = json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"text": text}}, ensure_ascii=False, indent=1)
    stream = ("".join(f"data: {line}{end}" for line in reply.split("\n")) + end).encode()
    replies, delivery = Replies(), Delivery()
    events = Events(replies, None)
    with replies.expecting(delivery):
        for at in range(0, len(stream), size):
            events.feed(stream[at : at + size])
    assert delivery.reply == {"text": text}


@settings(derandomize=True)
@given(st.lists(st.binary(max_size=4) | st.sampled_from([b"{", b"}", b"\n", b"data:", b'"id":1,', b'"error":', b'"'])))
def test_no_output_makes_a_reader_raise_or_invent_a_result(pieces):
    replies, delivery = Replies(), Delivery()
    lines, events = Lines(replies), Events(replies, delivery)
    with replies.expecting(delivery):
        for piece in [*pieces, b"\n\n"]:
            list(lines.feed(piece))
            events.feed(piece)
    assert not isinstance(delivery.reply, dict)
