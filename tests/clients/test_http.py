import asyncio
import gzip
import socket
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainstay import limits
from chainstay.clients.http import Http
from chainstay.clients.retry_after import retry_after
from chainstay.clients.stall import has_stalled
from chainstay.errors import ChainstayError, NoAnswerError, NotRunError, UnprovenError


def reply(status=200, body=b"", **headers):
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return (
        f"HTTP/1.1 {status} Reason\r\nContent-Length: {len(body)}\r\nConnection: close\r\n{lines}\r\n".encode() + body
    )


@pytest.fixture
async def http():
    client = Http()
    yield client
    await client.close()


@pytest.fixture
async def serve():
    """Starts a server that records requests and sends the given bytes in turn, once `together` are waiting."""
    servers = []

    async def serve(*replies, together=1):
        seen = []
        barrier = asyncio.Barrier(together)

        async def handle(reader, writer):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            seen.append(SimpleNamespace(line=first.removesuffix(" HTTP/1.1"), headers=headers, body=body))
            answer = replies[min(len(seen), len(replies)) - 1]
            await barrier.wait()
            writer.write(answer)
            writer.close()

        servers.append(await asyncio.start_server(handle, "127.0.0.1", 0, backlog=512))
        return f"http://127.0.0.1:{servers[-1].sockets[0].getsockname()[1]}", seen

    yield serve
    for server in servers:
        server.close()


async def failure(call):
    with pytest.raises(ChainstayError) as caught:
        await call
    return caught.value


@pytest.mark.parametrize(
    ("content", "kind", "body"),
    [
        (b'{"id": 123456789012345678901234567890}', "application/json", {"id": 123456789012345678901234567890}),
        (b'["cut \\ud83d"]', "application/json", ["cut \ufffd"]),
        (b"5", "application/problem+json", 5),
        (b"[1]", "text/plain", [1]),
        (b"12345", "text/plain", "12345"),
        (b"{broken", "application/json", "{broken"),
        (b"caf\xe9", "text/plain; charset=latin-1", "café"),
        (b"", "application/json", None),
    ],
)
async def test_response_bodies(http, serve, content, kind, body):
    url, _ = await serve(reply(200, content, Content_Type=kind))
    result = await http.request("get", url, {}, None)
    assert (result["status"], result["headers"]["content-type"], result["body"]) == (200, kind, body)


async def test_request_bodies_and_no_cookie_jar(http, serve):
    url, seen = await serve(reply(Set_Cookie="session=1"))
    await http.request("POST", url, {"X-Name": " Zoë ", "Content-Length": "1"}, {"a": "é"})
    await http.request("PUT", url, {"Content-Type": "text/csv"}, "a,é")
    assert [(each.headers["content-type"], each.body.decode()) for each in seen] == [
        ("application/json", '{"a":"é"}'),
        ("text/csv", "a,é"),
    ]
    assert seen[0].headers["x-name"] == "Zoë"
    assert "cookie" not in seen[1].headers


@pytest.mark.parametrize(
    ("status", "kind", "code"),
    [
        (401, ChainstayError, "auth"),
        (403, NotRunError, "rate_limited"),  # It names a wait.
        (400, ChainstayError, "tool_error"),
        (408, NoAnswerError, "connection"),
        (424, UnprovenError, "tool_error"),
        (499, UnprovenError, "tool_error"),
        (404, ChainstayError, "tool_error"),
        (429, NotRunError, "rate_limited"),
        (503, NoAnswerError, "connection"),
    ],
)
async def test_error_statuses(http, serve, status, kind, code):
    url, _ = await serve(reply(status, b'{"why": "no"}', Retry_After=7))
    error = await failure(http.request("POST", url.replace("//", "//me:secret@") + "/secret?secret", {}, None))
    assert (type(error), error.code, error.details) == (kind, code, {"status": status, "body": {"why": "no"}})
    assert error.message == f'{url} answered {status} Reason: {{"why": "no"}}'
    assert kind in (ChainstayError, UnprovenError) or error.retry_after == 7
    assert (await http.request("POST", url, {}, None, accept_errors=True))["status"] == status


async def test_a_403_that_names_no_wait_is_about_credentials(http, serve):
    url, _ = await serve(reply(403))
    error = await failure(http.request("POST", url, {}, None))
    assert (type(error), error.code) == (ChainstayError, "auth")


@pytest.mark.parametrize("body", [None, "x"])
async def test_a_request_is_not_written_after_a_stall(http, body):
    received = asyncio.Queue()

    async def handle(reader, writer):
        received.put_nowait(await reader.read(1))
        writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1") as server:
        guard = has_stalled.set(lambda: True)
        error = await failure(http.request("POST", f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", {}, body))
        has_stalled.reset(guard)
        assert (type(error), await received.get()) == (NotRunError, b"")


async def test_a_refused_connection_did_not_run(http):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        port = closed.getsockname()[1]
    error = await failure(http.request("POST", f"http://127.0.0.1:{port}/secret", {}, None))
    assert (type(error), error.code) == (NotRunError, "connection")
    assert "secret" not in error.message


@pytest.mark.parametrize("answer", [b"", reply(200, b"whole")[:-2], reply(200, b"plain", Content_Encoding="gzip")])
async def test_a_broken_answer_may_have_run(http, serve, answer):
    url, seen = await serve(answer)
    assert type(await failure(http.request("POST", url, {}, "x"))) is NoAnswerError
    assert len(seen) == 1


async def test_the_limit_counts_decompressed_bytes(http, serve, monkeypatch):
    monkeypatch.setattr(limits, "RESULT_BYTES", limits.MB)
    url, _ = await serve(reply(200, gzip.compress(bytes(2 * limits.MB)), Content_Encoding="gzip"))
    assert (await failure(http.request("GET", url, {}, None))).code == "too_large"


async def test_bad_requests_are_not_sent(http, serve):
    url, seen = await serve(reply())
    bad_urls = ["secret", "http://", url.replace("http", "ftp"), url + "/\nsecret", url + "secret"]
    for arguments in [
        *[("GET", bad, {}, None) for bad in bad_urls],
        ("GET", url, {"X-Key": "secret\r\nX-Other: 1"}, None),
        ("GET", url, {"X Key": "1"}, None),
        ("GET /", url, {}, None),
        ("POST", url, {}, [float("nan")]),
    ]:
        error = await failure(http.request(*arguments))
        assert error.code == "invalid_arguments"
        assert "secret" not in error.message
    assert not seen


async def test_redirects_within_the_origin_keep_the_headers(http, serve):
    url, seen = await serve(reply(307, Location="/b"), reply(303, Location="/c"), reply(200, b"done"))
    assert (await http.request("POST", url + "/a", {"Cookie": "k"}, "x"))["body"] == "done"
    assert [(each.line, each.headers["cookie"], each.body) for each in seen] == [
        ("POST /a", "k", b"x"),
        ("POST /b", "k", b"x"),
        ("GET /c", "k", b""),
    ]


async def test_only_reads_leave_the_origin_and_take_no_headers(http, serve):
    other, seen = await serve(reply(302, Location="/again"), reply())
    url, _ = await serve(reply(307, Location=other), reply(303, Location=other))
    assert (await failure(http.request("POST", url, {}, "x"))).code == "tool_error"
    assert (await http.request("POST", url, {}, "x"))["headers"]["location"] == other
    assert not seen
    assert (await http.request("GET", url.replace("//", "//me:pw@"), {"X-Key": "k"}, None))["status"] == 200
    assert [each.headers.keys() & {"x-key", "authorization"} for each in seen] == [set(), set()]


@pytest.mark.parametrize(("redirect", "then"), [(303, 429), (302, 404), (307, 429), (303, 303)])
async def test_a_redirected_write_may_have_run(http, serve, redirect, then):
    url, _ = await serve(reply(redirect, Location="/next"), reply(then, Location="/next"))
    assert type(await failure(http.request("POST", url, {}, "x"))) is NoAnswerError


async def test_a_moved_post_does_not_become_a_get(http, serve):
    url, seen = await serve(reply(301, Location="/next"), reply())
    assert "has moved" in (await failure(http.request("POST", url, {}, "x"))).message
    assert len(seen) == 1


async def test_many_requests_are_in_flight_at_once(http, serve):
    url, _ = await serve(reply(), together=300)
    results = await asyncio.gather(*(http.request("GET", url, {}, None) for _ in range(300)))
    assert {result["status"] for result in results} == {200}


def test_retry_after():
    assert retry_after({"Retry-After-Ms": "1500", "Retry-After": "9"}) == 1.5
    assert retry_after({"retry-after-ms": "soon", "retry-after": "9"}) == 9
    assert retry_after({"retry-after": formatdate(0, usegmt=True)}) == 0
    assert 3000 < retry_after({"retry-after": formatdate(time.time() + 3600, usegmt=True)}) <= 3600
    assert {retry_after({"retry-after": text}) for text in ("", "soon", "-1", "nan", "inf")} == {None}


@settings(derandomize=True)
@given(st.text() | st.floats().map(str))
def test_retry_after_is_a_finite_wait_or_nothing(header):
    wait = retry_after({"retry-after": header})
    assert wait is None or 0 <= wait < float("inf")
