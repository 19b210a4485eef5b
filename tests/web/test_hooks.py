"""Webhooks and callbacks over HTTP. tests/runs/test_webhooks.py has the rules for what a request starts."""

import asyncio
import json
from decimal import Decimal

import httpx2
import pytest

from chainstay import limits
from chainstay.web import hooks
from tests.support.console import Visitor, serving
from tests.support.delay import delaying_proxy
from tests.support.flows import call, called, create, flow, value
from tests.support.project import Project, until
from tests.support.senders import SECRET, SIGNED, signed
from tests.support.stored import blob_bytes

JSON = {"Content-Type": "application/json"}
OPEN = {"verify": "none"}
ECHO = value("echo", got="{{ input }}")
WAIT = {"id": "wait", "type": "wait_for", "event": "paid/1"}


@pytest.fixture
def post(stranger):
    """Sends a request with no token of the console's, and checks its status."""

    async def send(path, status, **request):
        answer = await stranger.http.post(path, **request)
        assert (answer.status_code, answer.headers["content-type"]) == (status, "application/json"), answer.text
        return answer.json()

    return send


async def status_line(url, head):
    """Of the answer to a request of which only the head is sent."""
    reader, writer = await asyncio.open_connection(*url.removeprefix("http://").split(":"))
    writer.write(f"{head}\r\nHost: any\r\n\r\n".encode())
    try:
        return (await asyncio.wait_for(reader.readline(), 30)).decode().strip()
    finally:
        writer.close()


@pytest.mark.parametrize("scheme", [*SIGNED, "token"])
async def test_what_a_provider_signed_makes_one_write_and_an_altered_request_none(idle_project, post, ledger, scheme):
    idle_project.write(flow(ledger, create("make", "{{ input.n }}"), webhook={"verify": scheme, "secret": SECRET}))
    content = json.dumps({"id": "evt_1", "event_id": "Ev1", "n": 1, "name": "Åse"}, ensure_ascii=False).encode()
    headers = JSON | signed(scheme, content) | {"Idempotency-Key": "1", "Host": "shop.example", "Origin": "null"}
    refused = [(content, JSON), (content, JSON | signed(scheme, content, secret="whsec_b3RoZXI="))]
    if scheme != "token":
        refused += [(content.replace(b'"n": 1', b'"n": 2'), headers), (content + b" ", headers)]
    if scheme not in ("token", "github"):
        refused += [(content, JSON | signed(scheme, content, age=age)) for age in (400, -400)]
    for altered, given in refused:
        await post("/hooks/flow", 401, content=altered, headers=given)
    assert await idle_project.runs.runtime.blobs.keys("runs") == []

    first = await post("/hooks/flow", 202, content=content, headers=headers)
    assert list(first) == ["id"] and await idle_project.runs.get(first["id"]).exists()
    await idle_project.wait(first["id"])
    assert await post("/hooks/flow", 202, content=content, headers=headers) == first
    assert called(ledger, "create") == [1]


async def test_a_form_is_input_and_wait_gives_the_result(idle_project, post, stranger):
    given = {"body": "{{ body }}", "query": "{{ query }}", "name": "{{ headers['x-name'] }}"}
    idle_project.write(flow(None, ECHO, webhook=OPEN | {"input": given}, output="{{ input }}", name="sign up/é"))
    request = {"data": {"tag": ["a", "b&c"]}, "headers": {"X-Name": "Åse".encode(), "Idempotency-Key": "1"}}
    record = await post("/hooks/sign%20up/%C3%A9?wait=true&page=2", 200, **request)
    assert record["status"] == "completed"
    assert record["output"] == {"body": {"tag": ["a", "b&c"]}, "query": {"page": "2"}, "name": "Åse"}
    again = await stranger.http.post("/hooks/sign up/é?page=2&wait=true", **request)
    assert (again.json(), again.headers["idempotent-replayed"]) == (record, "true")
    assert await post("/hooks/sign up/é?wait=true", 202, **request) == {"id": record["id"]}


async def test_a_run_that_has_not_ended_is_202_also_when_the_server_stops(project):
    project.write(flow(None, {"id": "ask", "type": "approval", "message": "?"}, webhook=OPEN), "asks")
    project.write(flow(None, WAIT, webhook=OPEN), "waits")
    async with httpx2.AsyncClient(trust_env=False, timeout=60) as sender:
        async with serving(project) as console:
            answer = await sender.post(f"{console.url}/hooks/asks?wait=true")
            assert (answer.status_code, answer.json()["status"]) == (202, "waiting")
            waiting = asyncio.create_task(sender.post(f"{console.url}/hooks/waits?wait=true"))
            await until(lambda: any((project.settings.home / "blobs/runs").glob("*/*/listening")))
        assert ((await waiting).status_code, list((await waiting).json())) == (202, ["id"])


async def test_a_request_that_wants_no_run_is_200(idle_project, post):
    idle_project.write(flow(None, ECHO, webhook={"verify": "slack", "secret": SECRET, "when": "body.type == 'x'"}))
    for body, answer in (({"type": "url_verification", "challenge": "c"}, {"challenge": "c"}), ({"type": "y"}, None)):
        content = json.dumps(body).encode()
        request = {"content": content, "headers": JSON | signed("slack", content)}
        assert await post("/hooks/flow", 200, **request) == (answer or {"id": None})


async def test_bad_input_is_400_with_its_cause(idle_project, post):
    webhook = OPEN | {"key": "{{ body.order }}"}
    idle_project.write(flow(None, ECHO, webhook=webhook, inputs={"order": {"type": "integer"}}))
    causes = {b'{"order": ': "not valid JSON", b"\xff": "not utf-8", b"7": "object", b"{}": "no key 'order'"}
    for content, cause in (causes | {b'{"order": "seven"}': "does not fit"}).items():
        said = (await post("/hooks/flow", 400, content=content, headers=JSON))["error"]
        assert cause in said and str(idle_project.directory) not in said
    assert "query" in (await post("/hooks/flow?a=%ff", 400, json={"order": 1}))["error"]
    assert await idle_project.runs.runtime.blobs.keys("runs") == []


async def test_an_oversized_body_is_refused_before_it_is_read(idle_project, post, stranger, monkeypatch):
    idle_project.write(flow(None, ECHO, webhook={"verify": "token", "secret": SECRET}))
    head = "POST /hooks/flow HTTP/1.1\r\nContent-Length: {}"
    assert " 413 " in await status_line(stranger.url, head.format(limits.WEBHOOK_BYTES + 1))

    async def pieces():
        for _ in range(6):
            yield b" " * limits.MB

    assert "limit of 5 MB" in (await post("/hooks/flow", 413, content=pieces()))["error"]
    monkeypatch.setattr(hooks, "_UPLOAD_SECONDS", 0.1)
    assert " 408 " in await status_line(stranger.url, head.format(10))


async def test_only_a_post_to_a_flow_with_a_webhook_is_taken(idle_project, post, stranger):
    idle_project.write(flow(None, ECHO, webhook=OPEN))
    idle_project.write(flow(None, ECHO), "plain")
    assert len({(await post(f"/hooks/{name}", 404))["error"] for name in ("plain", "absent", "", "%00", "a/b")}) == 1
    for method in ("GET", "HEAD", "PUT"):
        for path in ("/hooks/flow", "/callbacks/token/paid"):
            answer = await stranger.http.request(method, path)
            assert (answer.status_code, answer.headers["allow"]) == (405, "POST")


async def test_the_owners_fault_is_503_and_its_cause_is_only_logged(idle_project, post, caplog):
    idle_project.write(flow(None, ECHO, webhook={"verify": "token", "secret": "${NOT_SET}"}), "unset")
    idle_project.write(flow(None, {"id": "a", "type": "no_such_type"}, webhook=OPEN), "broken")
    for name, cause in (("unset", "NOT_SET"), ("broken", "no_such_type")):
        assert cause not in (await post(f"/hooks/{name}", 503))["error"] and cause in caplog.text


async def test_an_unreachable_temporal_is_503_and_starts_nothing(idle_project, temporal, monkeypatch):
    monkeypatch.setattr(hooks, "PATIENCE", 0.3)
    async with delaying_proxy(temporal.port) as proxy:
        far = Project(idle_project.directory, proxy.address)
        far.write(flow(None, ECHO, webhook=OPEN))
        async with serving(far) as console, Visitor(console.url) as sender:
            proxy.round_trip = 60
            answer = await sender.http.post("/hooks/flow")
            assert (answer.status_code, answer.headers["retry-after"], blob_bytes(far)) == (503, "5", b"")
            proxy.round_trip = 0
            monkeypatch.undo()
            assert (await sender.http.post("/hooks/flow")).status_code == 202


async def test_a_callback_delivers_its_body_once(idle_project, post, stranger, ledger):
    handle = await idle_project.start(flow(ledger, call("ask", "create", id=1, note="{{ run.callback_url }}"), WAIT))
    url = (await until(lambda: ledger.calls("create")))[0]["arguments"]["note"]
    await post(f"{url[:-1]}x/paid/1", 404)
    for address in (url, f"{url}/", f"{url}/a%0Db", f"{url}/{'x' * 201}"):
        await post(address, 400)
    await post(f"{url}/paid/1", 400, content=b"{", headers=JSON)
    await post(f"{url}/paid/1", 413, content=b"x" * (limits.EVENT_BYTES + 1))

    content = b'{"sum": 12345678901234567.89, "table": {"$table": "runs/x", "rows": 1}, "text": "{{ 1 }}"}'
    assert await post(f"{url}/paid/1", 202, content=content, headers=JSON) == {"event": "paid/1"}
    assert await handle.result() == {"result": json.loads(content, parse_float=Decimal)}
    again = await stranger.http.post(f"{url}/paid/1", data={"sum": "2"})
    assert (again.status_code, again.headers["idempotent-replayed"]) == (202, "true")
    await post(f"{url}/refunded", 410)
