"""The list of runs, and one run's page."""

import threading

from chainstay.web.pages import run_list
from chainstay.words import dollars
from tests.support.claude_script import by_turn, hold, reply, tool_use
from tests.support.console import serving
from tests.support.flows import call, called, each, flow, ids, sub_flow, value
from tests.support.project import until
from tests.support.prompts import batched


async def test_the_list_has_each_runs_figures_and_error_and_filters(idle_project, console, ledger):
    name = idle_project.settings.task_queue
    ledger.fault(tool="get", where={"id": 1}, error="No such thing")
    last = call("last", "fail", message="It broke") | {"when": "input.fail"}
    idle_project.write(flow(ledger, each("get", "get", continue_on_error=True), last), name)
    good, bad = [await idle_project.run(None, {"fail": fail}, name=name, rows=ids(3)) for fail in (False, True)]
    await console.sees("/", good.id, flow=name, status="completed")
    (row,) = (await console.sees("/", bad.id, flow=name, status="failed", since="1h")).rows
    assert "2 ok 1 failed" in row and "tool_error" in row and "It broke" in row
    assert "No run matches" in (await console.get("/", flow=name, since="2999-01-01")).text
    assert "No run matches" in (await console.get("/", flow='it\'s "odd" \\ OR 1=1')).text
    for query in ({"since": "soon"}, {"status": "done"}, {"after": "x"}):
        await console.get("/", 400, **query)
    for absent in ("absent", "é" * 3000):
        assert "There is no run" in (await console.get(f"/runs/{absent}", 404)).text
    assert "Did you mean 'get'" in (await console.get(f"/runs/{good.id}", 400, step="gett")).text


async def test_the_pages_of_the_list_have_each_run_once_as_it_stands(idle_project, console, monkeypatch):
    monkeypatch.setattr(run_list, "_RUNS", 4)
    name = idle_project.settings.task_queue
    idle_project.write({"steps": [value("x", x="{{ 1 / input }}")]}, name)
    runs = [await idle_project.run(None, number, name=name) for number in range(11)]
    idle_project.write({"steps": [value("x", x=1)]}, name)
    await idle_project.retry(runs[0].id, plan=await idle_project.runs.plan_retry(runs[0].id, reload=True))
    page = await console.sees("/", f"{runs[0].id} Completed", flow=name)
    listed = page.rows
    while older := page.links.get("Older") or page.links.get("Keep looking"):
        listed += (page := await console.get(older)).rows
    assert sorted(row.split()[1] for row in listed) == sorted(run.id for run in runs)
    assert (await console.get("/", flow=name, status="failed")).rows == []


async def test_a_step_shows_what_was_sent_what_came_back_and_each_attempt(idle_project, console, ledger):
    ledger.fault(tool="echo", status=503, times=2)
    poll = call("poll", "list_items", cursor="{{ previous.next_cursor }}")
    steps = [
        call("say", "echo", text="hello there"),
        poll | {"repeat": {"until": "not result.next_cursor"}},
        value("never", x=1) | {"when": False},
    ]
    run = await idle_project.run(flow(ledger, *steps))
    page = await console.get(f"/runs/{run.id}", step="say")
    assert "Sent echo on acme text hello there Came back" in page.text and "3 attempts" in page.text
    assert page.text.count("503") == 2 and "Attempt 3 Succeeded" in page.text
    assert "Round 2" in (await console.get(f"/runs/{run.id}", step="poll")).text
    assert "was skipped" in (await console.get(f"/runs/{run.id}", step="never")).text


async def test_a_large_value_is_cut_short_and_downloads_whole(idle_project, console, ledger):
    run = await idle_project.run(flow(ledger, call("fetch", "big", size=3_000_000)))
    for query in ({"step": "fetch"}, {}):
        page = await console.get(f"/runs/{run.id}", **query)
        assert len(page.response.content) < 40_000
        assert len((await console.http.get(page.links["Download all of it"])).json()["result"]) == 3_000_000


async def test_the_grid_pages_filters_finds_and_downloads(idle_project, console, ledger):
    ledger.fault(tool="get", where={"id": 1100}, error="Gone away")
    rows = [{"id": str(n), "name": f'Straße "{n}"', "sum": "=1+1"} for n in range(1200)]
    rows[700]["id"] = "seven"
    step = each("get", "get", continue_on_error=True, where="row.id != '3'", into="got")
    run = await idle_project.run(flow(ledger, step), rows=rows)
    path = f"/runs/{run.id}"

    async def numbers(**query):
        page = await console.get(path, **query)
        found = page.rows
        while more := next((href for text, href in page.links.items() if text.startswith("Keep looking")), None):
            found += (page := await console.get(more)).rows
        return [int(row.split()[0].replace(",", "")) for row in found]

    for part in ({"step": "get"}, {"show": "output"}):
        assert await numbers(**part, **{"from": 480}) == list(range(480, 530))
        assert await numbers(**part, outcome="failed") == [701, 1101]
        assert await numbers(**part, code="tool_error") == await numbers(**part, find="gone AWAY") == [1101]
        assert await numbers(**part, find='STRASSE "1199"') == await numbers(**part, find='1199","id":1199}') == [1200]
        assert await numbers(**part, find="sum") == await numbers(**part, **{"from": 5000}) == []
    assert await numbers(step="get", outcome="skipped") == [4]
    assert await numbers(show="input", find="seven") == [701]
    page = await console.get(path, step="get", outcome="failed")
    failed = await console.table(page.links["CSV"])
    assert [(row["id"], row["_error_code"]) for row in failed] == [
        ("seven", "invalid_arguments"),
        ("1100", "tool_error"),
    ]
    whole = await console.table((await console.get(path)).links["CSV"])
    assert len(whole) == 1200 and whole[0]["sum"] != "=1+1"
    assert "Sent get on acme id 1100" in (await console.get(path, step="get", row=1101)).text
    assert "tool_error get failed: Gone away The row" in (await console.get(path, show="output", row=1101)).text
    given = await console.http.get(f"/downloads/{run.id}", params={"show": "input", "row": 701, "format": "json"})
    assert given.json() == {"row": rows[700]}
    await console.get(path, 404, step="get", row=1201)
    await console.get(path, 400, step="get", **{"from": "x"})
    await console.get(f"/downloads/{run.id}", 400, format="../x")


async def test_rows_that_were_dropped_or_sent_together_are_found(idle_project, console, ledger):
    tags = {"tags": "{{ chunk | map(attribute='name') | list }}"}
    step = each("look", "inspect", keep="row.name != 'Bo'", rows_per_call=5, arguments=tags)
    run = await idle_project.run(flow(ledger, step), rows=[{"name": name} for name in ("Ann", "Bo", "Cy")])
    page = await console.get(f"/runs/{run.id}", step="look", find="bo")
    assert page.rows == ["2 Dropped Bo"] and "2 succeeded 1 dropped" in page.text
    assert [row["name"] for row in await console.table(page.links["CSV"])] == ["Bo"]
    assert "one of 2 rows in a single call" in (await console.get(f"/runs/{run.id}", step="look", row=3)).text


async def test_a_table_under_way_shows_its_rows_and_can_be_cancelled(idle_project, console, ledger):
    ledger.fault(tool="create", where={"id": 2}, hold=True)
    run = await idle_project.start(flow(ledger, each("write", "create", concurrency=1)), rows=ids(4))
    await until(lambda: len(ledger.calls("create")) == 3)
    page = await console.sees(f"/runs/{run.id}", "2 of 4")
    assert [row.split()[1] for row in page.rows] == ["Succeeded", "Succeeded", "Running", "Pending"]
    await console.submit(page, do="cancel")
    assert (await idle_project.wait(run.id, for_people=True)).status == "cancelled"
    await console.submit(page, do="cancel", status=409)
    ledger.clear_faults()

    retry = await console.follow(await console.get(f"/runs/{run.id}"), "Retry")
    assert "1 write may or may not have been made" in retry.text
    await console.submit(retry, unknown="skip")
    assert (await idle_project.wait(run.id, for_people=True)).status == "completed"
    assert called(ledger, "create") == [0, 1, 2, 3]


async def test_a_retry_on_the_fixed_file_keeps_the_writes_and_happens_once(idle_project, console, ledger):
    def saved(total):
        return flow(ledger, each("write", "create"), value("sum", total=total))

    run = await idle_project.run(saved("{{ 1 / 0 }}"), rows=ids(2))
    idle_project.write(saved("{{ steps.write.succeeded }}"))
    plain = await console.follow(await console.get(f"/runs/{run.id}"), "Retry")
    assert "The flow's file has changed" in plain.text
    fixed = await console.follow(plain, "Retry on the fixed file")
    assert "write Kept as it ended sum Run again: edited" in fixed.text
    await console.submit(fixed)
    assert (await idle_project.wait(run.id)).output == {"total": 2}
    await console.submit(fixed, status=409)
    assert called(ledger, "create") == [0, 1]
    assert len((await console.get(f"/runs/{run.id}", step="write")).rows) == 2


async def test_sub_flows_link_both_ways(idle_project, console):
    idle_project.write({"steps": [value("double", x="{{ input.n }}{{ input.n }}")]}, "inner")
    step = sub_flow("each", "inner", for_each="{{ rows }}", input={"n": "{{ row.id }}"}, concurrency=1)
    run = await idle_project.run({"steps": [step]}, rows=[{"id": "a"}, {"id": "b"}])
    child = await console.follow(await console.get(f"/runs/{run.id}", step="each", row=2), "Open the sub-flow")
    assert '"x": "bb"' in child.text and not child.forms[1:]
    assert (await console.follow(child, run.id)).url.path == f"/runs/{run.id}"
    assert "inner" in (await console.sees(f"/runs/{run.id}", "Flows that it started")).links


async def test_a_row_shows_the_steps_that_it_went_through_also_after_a_retry(idle_project, console, ledger):
    ledger.fault(refuse="Not today", tool="create", where={"id": 1})
    steps = [call("look", "get", id="{{ row.id }}"), call("save", "create", id="{{ row.id }}")]
    loop = {"id": "each", "type": "flow", "for_each": "{{ rows }}", "steps": steps, "continue_on_error": True}
    run = await idle_project.run(flow(ledger, loop), rows=ids(2))
    assert "Not today" in (await console.get(f"/runs/{run.id}", step="each", row=2)).text
    await idle_project.retry(run.id)
    kept = await console.get(f"/runs/{run.id}", step="each", row=1)
    assert "get on acme" in kept.text and '"name": "item 0"' in kept.text


async def test_an_agents_conversation_shows_as_it_goes(idle_project, console, ledger, claude):
    go_on = threading.Event()
    asks = reply("Let me look.", tool_use("get", {"id": 7}), tool_use("fail", {"message": "No luck"}))
    claude(by_turn(asks, reply("The answer is ", hold(go_on), "seven.")))
    agent = {"id": "agent", "type": "agent", "prompt": "What is 7?", "connections": ["acme"]}
    run = await idle_project.start(flow(ledger, agent))
    page = await console.sees(f"/runs/{run.id}", "Writing The answer is")
    assert "Prompt What is 7? Claude turn 1 · 15 tokens" in page.text and "seven." not in page.text
    go_on.set()
    cost = (await idle_project.wait(run.id)).cost_usd
    page = await console.get(f"/runs/{run.id}", step="agent")
    assert cost and page.text.count(f"30 tokens · {dollars(cost)}") == 2
    await console.sees("/", dollars(cost), status="completed")
    assert (
        "get on acme" in page.text and "Claude was told name item 7" in page.text and "fail on acme Failed" in page.text
    )
    assert "The answer is seven." in page.text and "30 tokens" in page.text


async def test_a_table_says_that_it_waits_for_a_message_batch(idle_project, console, claude):
    api = claude(lambda request: "Fine.")
    api.batches.open.clear()
    run = await idle_project.start({"steps": [batched()]}, rows=ids(2))
    await console.sees(f"/runs/{run.id}", "waiting for 2 requests in message batches")
    api.batches.open.set()
    await idle_project.wait(run.id)
    assert "Came back Fine." in (await console.get(f"/runs/{run.id}", step="ask", row=2)).text


async def test_a_run_with_no_worker_says_so(idle_project):
    async with serving(idle_project) as console:
        run = await idle_project.runs.start("any", task_queue=f"other-{idle_project.settings.task_queue}")
        page = await console.get(f"/runs/{run.id}")
        assert "Waiting for a worker" in page.text and "once chainstay worker is up" in page.text
        await console.get(f"/downloads/{run.id}", 404, format="csv")


async def test_a_run_whose_blobs_are_gone_still_shows_its_record(idle_project, tmp_path):
    async with idle_project.worker():
        run = await idle_project.run({"steps": [{"id": "stop", "type": "fail", "message": "It broke"}]})
    async with serving(idle_project, blobs=str(tmp_path / "another")) as console:
        page = await console.get(f"/runs/{run.id}")
        assert "It broke" in page.text and "stop Failed" in page.text and "is not in the blob store" in page.text
        await console.get(f"/downloads/{run.id}", 503, step="stop", format="json")
