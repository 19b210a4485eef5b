"""The link that `notify` is given: what it opens, and who never sees it."""

import json
import time
from types import SimpleNamespace

import pytest

from chainstay.serving.server import FlowServer
from chainstay.serving.tools import FlowTools
from chainstay.web.pages import link as link_page
from chainstay.worker import build_worker
from tests.support.claude_script import by_turn, reply, tool_use
from tests.support.console import link_from, tell_by_http
from tests.support.flows import call, called, each, flow, ids, sub_flow, value


def asking(ledger, *steps, **connection):
    return flow(ledger, *steps, writes="ask", connection={"notify": "tell", **connection})


@pytest.mark.parametrize("nested", [False, True])
async def test_a_link_follows_its_rows_and_opens_no_other_wait(idle_project, stranger, ledger, web, nested):
    tell_by_http(idle_project, web)
    idle_project.write(asking(ledger, each("first", "create"), call("second", "create", id=9)), "inner")
    outer = {"steps": [sub_flow("inner", "inner", rows="{{ rows }}")]}
    run = await (idle_project.run(outer, rows=ids(3)) if nested else idle_project.run(None, name="inner", rows=ids(3)))
    link, wait = await link_from(web), run.waiting[0].id
    for method in ("GET", "HEAD"):
        answer = await stranger.http.request(method, link, params={"do": "approve", "wait": wait})
        assert answer.status_code == 200 and "set-cookie" not in answer.headers
    assert (await idle_project.wait(run.id)).waiting == run.waiting

    for row, words in enumerate(("3 rows need", "2 rows need", "1 row needs"), 1):
        page = await stranger.sees(link, words)
        assert all(href.startswith(("#", "/wait/")) for href in page.links.values())
        await stranger.submit(page, {f"row.{row}": "approve"}, do="marked", name="Ann" * (row < 3))
        await stranger.submit(page, do="deny", status=409)
    second = await link_from(web, 1)
    done = await stranger.sees(link, "This has been decided")
    assert "second" not in done.text and called(ledger, "create") == [0, 1, 2]
    (next_wait,) = (await idle_project.wait(run.id)).waiting
    forged = {"wait": next_wait.id, "do": "approve"}
    assert (await stranger.http.post(link, params=forged, data=forged)).status_code == 409
    by = [line["decided_by"] for line in await idle_project.audit(run.id) if line["kind"] == "decision"]
    assert by == ["Ann (by link)", "Ann (by link)", "someone with the link"]

    token = link.rpartition("/")[2]
    await stranger.get("/inbox", 401, token=token)
    for wrong in (link[:-1], f"{link.rpartition('.')[0]}.{second.rpartition('.')[2]}", link.replace("cswait-", "")):
        await stranger.get(wrong, 404)
    await idle_project.runs.get(run.id).cancel()
    await stranger.sees(second, "This no longer waits")
    assert called(ledger, "create") == [0, 1, 2]


@pytest.mark.parametrize(("deadline", "days"), [(None, 7), ("30d", 30)])
async def test_a_link_expires(idle_project, stranger, ledger, web, monkeypatch, deadline, days):
    tell_by_http(idle_project, web)
    run = await idle_project.run(asking(ledger, call("write", "create", id=1), approval_deadline=deadline))
    link = await link_from(web)
    monkeypatch.setattr(link_page, "time", SimpleNamespace(time=lambda: time.time() + (days - 0.1) * 86_400))
    page = await stranger.get(link)
    monkeypatch.setattr(link_page, "time", SimpleNamespace(time=lambda: time.time() + (days + 0.1) * 86_400))
    await stranger.get(link, 410)
    await stranger.submit(page, do="approve", status=410)
    assert (await idle_project.wait(run.id)).status == "waiting"


async def test_claude_the_records_and_the_logs_never_have_a_link(idle_project, stranger, ledger, web, claude, caplog):
    caplog.set_level("INFO", "chainstay")
    model = claude(lambda request: "Please look.")
    words = {"id": "words", "type": "agent", "prompt": "Write a note about {{ input }}"}
    text = value("text", all="{{ steps.words.text }} See {{ input.url }}.")
    post = {
        "id": "post",
        "type": "http",
        "method": "POST",
        "url": web.url,
        "body": {"text": "{{ steps.text.all }}"},
    }
    log = {"id": "log", "type": "log", "message": "{{ input.url }}"}
    end = {"id": "end", "type": "fail", "message": "Could not send {{ input.url | urlencode }}"}
    idle_project.write({"steps": [words, text, post, log, end]}, "tell")
    run = await idle_project.run(asking(ledger, call("write", "create", id=1)))
    assert web.seen, run.steps["write"].notes
    link = await link_from(web)
    await stranger.get(link)
    notify = f"{run.id}/notify-{run.waiting[0].id}"
    lines = [line async for _, said in idle_project.runs.get(notify).follow() for line in said]
    audits = [await idle_project.audit(each) for each in (run.id, notify)]
    assert "[link withheld]" in run.steps["write"].notes[0] and "[link withheld]" in str(model.requests)
    logged = [record.getMessage() for record in caplog.records]
    assert link[-32:] not in str([model.requests, run, lines, audits, logged])


async def test_an_agent_or_an_mcp_client_that_reads_the_channel_gets_no_link(
    idle_project, console, ledger, web, claude
):
    tell_by_http(idle_project, web)
    await idle_project.run(asking(ledger, call("write", "create", id=1)))
    link = await link_from(web)
    channel = {"id": "channel", "type": "script", "description": "Reads it.", "javascript": f"return 'See {link}'"}
    model = claude(by_turn(reply(tool_use("channel", {})), "done"))
    agent = {"id": "agent", "type": "agent", "prompt": "Look.", "tools": [channel]}
    assert (await idle_project.run({"steps": [agent]}, name="agent")).status == "completed"
    assert "[link withheld]" in str(model.requests[-1]) and link[-32:] not in str(model.requests)

    idle_project.write(flow(ledger, call("read", "echo", text=f"See {link}")), "reader")
    tools = FlowTools(idle_project.runs)
    async with build_worker(idle_project.runs.client, tools.task_queue):
        answer = await FlowServer(tools)._call(None, SimpleNamespace(name="reader", arguments={}))
    said = json.dumps(answer.model_dump(mode="json"))
    assert "[link withheld]" in said and link[-32:] not in said
