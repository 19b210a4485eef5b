"""Who gets in, and what a page may do."""

import asyncio

import pytest

from chainstay import limits
from chainstay.web.app import console_routes
from tests.support.console import TOKEN, Visitor, serving
from tests.support.flows import call, each, flow, value

MARKUP = "<img src=x onerror=alert(1)>\"'‮"


async def test_every_route_of_the_console_needs_the_token(idle_project, console, stranger):
    run = await idle_project.run({"steps": [{"id": "ask", "type": "approval", "message": "private words"}]})
    for route in console_routes()[-1].routes:
        path = route.path_format.format(run=run.id, flow="flow")
        for method in route.methods:
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Cookie": "chainstay_0=e30.00"}):
                data = {"do": "approve", "wait": run.waiting[0].id}
                answer = await stranger.http.request(method, path, params=data, data=data, headers=headers)
                assert (answer.status_code, "private" in answer.text) == (401, False), (method, path)
    assert (await idle_project.wait(run.id)).status == "waiting"
    assert (await stranger.http.get("/static/console.css")).status_code == 200


async def test_the_token_is_exchanged_for_a_cookie_that_does_not_hold_it(console, stranger):
    assert "not the token" in (await stranger.get("/", 401, token="wrong")).text
    asked = await stranger.get("/inbox", 401, after="")
    given = asked.forms[0]["fields"] | {"name": " Ann\nLee ", "token": TOKEN}
    answer = await stranger.http.post("/sign-in", data=given, follow_redirects=False)
    cookie = answer.headers["set-cookie"]
    assert answer.headers["location"] == "/inbox?after="
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and TOKEN not in cookie
    assert "Ann Lee" in (await stranger.get("/flows")).text
    await stranger.http.post("/sign-out")
    await stranger.get("/flows", 401)
    assert str((await stranger.get("/flows", token=TOKEN, name="Bo")).url) == f"{console.url}/flows"
    for elsewhere in ("//other.example", "/\\other.example", "https://other.example"):
        answer = await stranger.http.post("/sign-in", data=given | {"next": elsewhere}, follow_redirects=False)
        assert answer.headers["location"] == "/"


async def test_a_new_token_ends_every_session_and_with_none_nobody_gets_in(idle_project):
    async with serving(idle_project) as first, Visitor(first.url) as visitor:
        await visitor.get("/", token=TOKEN)
        (session,) = visitor.http.cookies.values()
    for token in ("another-made-up-token", None):
        async with serving(idle_project, token=token) as console, Visitor(console.url) as visitor:
            cookie = f"chainstay_{console.url.rpartition(':')[2]}={session}"
            for headers in ({"Cookie": cookie}, {"Authorization": "Bearer"}, {"X-Forwarded-User": "Ann"}):
                assert (await visitor.http.get("/", headers=headers)).status_code == 401
            page = await visitor.get("/?token=", 401)
            assert ("Set CHAINSTAY_WEB_TOKEN" in page.text) == (token is None)


async def test_another_sites_name_or_page_is_refused(idle_project):
    settings = {"web_url": "https://flows.example", "web_hosts": "Console.internal, other.internal"}
    async with serving(idle_project, **settings) as console:
        for host in ("flows.example", "console.internal:8240", "localhost:1", "[::1]:2", "other.internal"):
            assert (await console.http.get("/flows", headers={"Host": host})).status_code == 200
        for host in ("rebound.example", "flows.example.rebound.example", "localhost@rebound.example", ""):
            for path in ("/flows", "/sign-in", "/wait/any"):
                assert (await console.http.get(path, headers={"Host": host})).status_code == 400
        foreign = [{"Origin": each} for each in ("https://other.example", "null", "http://127.0.0.1:1")]
        for headers in (*foreign, {"Sec-Fetch-Site": "same-site"}):
            for path in ("/flows/any", "/sign-in", "/wait/any"):
                assert (await console.http.post(path, headers=headers)).status_code == 403
        for origin in (console.url, "https://flows.example"):
            assert (await console.http.post("/flows/any", headers={"Origin": origin})).status_code == 404


async def test_data_is_text_on_every_page_under_a_strict_policy(idle_project, console, ledger):
    ledger.fault(tool="echo", error=MARKUP)
    echo = call("echo", "echo", text="{{ input.said }}") | {"name": MARKUP, "continue_on_error": True}
    ask = {"id": "ask", "type": "approval", "for_each": "{{ rows }}", "message": MARKUP, "edit": {MARKUP: {}}}
    inputs = {
        "said": {"type": "string", "default": MARKUP, "title": MARKUP},
        MARKUP: {"enum": [MARKUP], "default": MARKUP},
    }
    steps = (echo, each("get", "get"), ask)
    idle_project.write(flow(ledger, *steps, name=MARKUP, description=MARKUP, inputs=inputs))
    run = await idle_project.runs.start(MARKUP, rows=[{"id": 1, MARKUP: MARKUP}], id=f"a/b?c#d%2F{MARKUP}")
    await idle_project.wait(run.id)
    await console.sees("/inbox", "Review")
    seen, paths = set(), ["/", "/runs/%3Cimg%3E"]
    while paths:
        if (path := paths.pop().partition("#")[0]) not in seen and path.startswith("/") and "download" not in path:
            seen.add(path)
            page = await console.get(path, 404 if path == "/runs/%3Cimg%3E" else 200)
            assert "default-src 'none'; script-src 'self'" in page.response.headers["content-security-policy"]
            assert not any(given.keys() & {"onerror", "style"} or given.get("src") == "x" for _, given in page.tags)
            assert "‮" not in page.text, path
            # Other tests' runs are on the same Temporal.
            paths += [to for to in page.links.values() if "onerror" in to or not to.startswith(("/runs/", "/inbox/"))]
    assert len(seen) > 10


@pytest.mark.parametrize("declared", [True, False])
async def test_a_body_past_its_limit_is_refused_and_starts_nothing(idle_project, console, monkeypatch, declared):
    monkeypatch.setattr(limits, "UPLOAD_BYTES", 3 * limits.MB)
    idle_project.write({"steps": [value("set", x=1)]})

    async def pieces(count):
        yield b"do=start"
        for number in range(count):
            yield b"&x%d=" % number + b"x" * (limits.MB // 2)
            await asyncio.sleep(0)

    for path, megabytes in (("/flows/flow", 3), ("/sign-in", 2)):
        body = pieces(2 * megabytes)
        content = b"".join([piece async for piece in body]) if declared else body
        answer = await console.http.post(
            path, content=content, headers={"Content-Type": "application/x-www-form-urlencoded"}
        )
        assert (answer.status_code, f"limit of {megabytes} MB" in answer.text) == (413, True)
    assert not (idle_project.settings.home / "blobs/runs").exists()
