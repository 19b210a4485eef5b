"""Settling each kind of wait, judged by the server's ledger."""

import asyncio

import pytest

from tests.support.console import serving
from tests.support.flows import call, called, each, flow, ids, sub_flow
from tests.support.oauth_server import OAuthServer
from tests.support.project import until

REVIEW = {
    "id": "review",
    "type": "approval",
    "for_each": "{{ rows }}",
    "message": "Create {{ row.id }}?",
    "edit": {"id": {"type": "integer", "maximum": 99}, "a.note": {"type": "string"}},
}
WRITE = each(
    "write", "create", over="steps.review.rows", arguments={"id": "{{ row.id }}", "note": "{{ row['a.note'] }}"}
)


def wait_page(record):
    wait = record.waiting[0]
    return f"/inbox/{record.id}?wait={wait.id}" + f"&inside={wait.run}" * (wait.run != record.id)


async def test_rows_are_approved_rejected_and_left_across_pages(idle_project, console, ledger):
    write = each("write", "create", continue_on_error=True)
    run = await idle_project.run(flow(ledger, write, writes="ask"), rows=ids(620))
    inbox = await console.sees("/inbox", run.id)
    page = await console.follow(inbox, f"Review write in {run.id}")
    assert "620 rows need your approval" in page.text and "create on acme" in page.text
    calls = await console.table(page.links["CSV"])
    assert (len(calls), calls[-1]) == (620, {"_row": "620", "_connection": "acme", "_tool": "create", "id": "619"})
    assert "To stop asking" not in page.text + inbox.text
    assert "No row is marked" in (await console.submit(page, do="marked", status=400)).text

    later = await console.get(f"{wait_page(run)}&from=480")
    assert [name for name in later.form["fields"] if name.startswith("row.")] == [f"row.{n}" for n in range(480, 530)]
    marks = {"row.499": "approve", "row.502": "approve", "row.503": "deny", "reason.503": "A duplicate"}
    await console.submit(later, marks, do="marked")
    rest = await console.sees(wait_page(run), "617 rows need")
    assert called(ledger, "create") == [498, 501]
    assert "Olga: approved 2 rows, rejected 1 row" in rest.text
    assert "nothing changed" in (await console.submit(page, do="approve", status=409)).text

    await console.submit(rest, {"row.1": "approve"}, do="deny", reason="Not this month")
    await idle_project.wait(run.id, for_people=True)
    assert called(ledger, "create") == [0, 498, 501]
    reasons = {line["row"]: line["reason"] for line in await idle_project.audit(run.id) if line["kind"] == "call"}
    assert (reasons[503], reasons[2]) == ("A duplicate", "Not this month")
    await console.sees(wait_page(run), "This has been decided")
    assert run.id not in (await console.get("/inbox")).text


async def test_a_correction_is_checked_first_and_only_changed_cells_count(idle_project, console, ledger):
    rows = [{"id": "1", "a.note": "two\r\nlines\x1b"}, {"id": "2", "a.note": "\nx"}, {"id": "3", "a.note": None}]
    run = await idle_project.run(flow(ledger, REVIEW, WRITE), rows=rows)
    page = await console.get(wait_page(run))
    typo = page.form["fields"] | {"cell.2.id": "2o", "cell.3.id": "100", "do": "check"}
    checked = await console.http.post(page.url, data=typo, headers={"Accept": "application/json"})
    assert {row: list(cells) for row, cells in checked.json()["cells"].items()} == {"2": ["id"], "3": ["id"]}
    assert "does not fit" in (await console.submit(page, typo, do="approve", status=400)).text
    unmarked = {"cell.2.id": "20", "row.1": "approve"}
    assert "Row 2 is corrected but not marked" in (await console.submit(page, unmarked, do="marked", status=400)).text
    for button in ("approve", "check"):
        assert "cannot be corrected" in (await console.submit(page, {"cell.1.other": "x"}, do=button, status=400)).text
    await console.submit(page, {"cell.2.id": "20"}, do="check")
    assert (await idle_project.wait(run.id)).waiting == run.waiting

    await console.submit(page, {"cell.2.id": "20", "cell.3.id": "typo", "row.3": "deny"}, do="approve")
    assert (await idle_project.wait(run.id, for_people=True)).status == "completed"
    sent = sorted((each["arguments"]["id"], each["arguments"]["note"]) for each in ledger.calls("create"))
    assert sent == [(1, "two\r\nlines\x1b"), (20, "\nx")]
    row = await console.get(f"/runs/{run.id}", step="review", row=2)
    assert "Approved by Olga id was corrected from 2 to 20" in row.text
    assert "a.note was" not in (await console.get(f"/runs/{run.id}", step="review", row=1)).text
    rejected = await console.get(f"/runs/{run.id}", step="review", code="denied")
    assert [each.split()[:2] for each in rejected.rows] == [["3", "Rejected"]]


async def test_of_many_clicks_at_once_on_two_consoles_one_decides(idle_project, console, ledger):
    run = await idle_project.run(flow(ledger, call("one", "create", id=1), call("two", "create", id=2), writes="ask"))
    async with serving(idle_project) as second:
        pages = [(each, await each.get(wait_page(run))) for each in (console, second)] * 4
        answers = await asyncio.gather(*(each.submit(page, do="approve", status=None) for each, page in pages))
    statuses = sorted(answer.status for answer in answers)
    assert statuses in ([200] + [409] * 7, [200] * 2 + [409] * 6)
    await until(lambda: ledger.calls("create"))
    assert [wait.step for wait in (await idle_project.wait(run.id)).waiting] == ["two"]
    assert called(ledger, "create") == [1]


@pytest.mark.parametrize("nested", [False, True])
async def test_a_question_is_a_form(idle_project, console, ledger, nested):
    idle_project.write(flow(ledger, call("ask", "ask"), output="{{ steps.ask.result }}"), "inner")
    outer = {"steps": [sub_flow("inner", "inner")], "output": "{{ steps.inner.result }}"}
    run = await (idle_project.run(outer) if nested else idle_project.run(None, name="inner"))
    page = await console.follow(await console.get(f"/runs/{run.waiting[0].run}"), "Review")
    assert (page.form["fields"]["field.region"], page.form["fields"]["field.tier"]) == ("", "basic")
    assert "region" in (await console.submit(page, do="answer", status=400)).text
    await console.submit(page, do="approve", status=400)
    await console.submit(page, {"field.region": "eu"}, do="answer")
    output = str((await idle_project.wait(run.id, for_people=True)).output)
    assert "eu" in output and "basic" in output


async def test_writes_in_doubt_are_settled_row_by_row(idle_project, ledger):
    ledger.fault(tool="create", hold=True)
    worker = idle_project.spawn_worker()
    run = await idle_project.start(flow(ledger, each("write", "create")), rows=ids(3))
    await until(lambda: len(ledger.calls("create")) == 3)
    worker.kill()
    ledger.clear_faults()
    async with serving(idle_project) as console, idle_project.worker():
        page = await console.get(wait_page(await idle_project.wait(run.id)))
        assert "3 writes may or may not have been made" in page.text
        await console.submit(page, {"row.2": "retry"}, do="skip")
        record = await idle_project.wait(run.id, for_people=True)
    assert (record.status, called(ledger, "create")) == ("completed", [0, 1, 1, 2])


async def test_a_login_names_its_command_and_can_be_tried_again(idle_project, console):
    with OAuthServer() as server:
        idle_project.connections({"acme": {"url": server.url, "oauth": True, "writes": "allow"}})
        run = await idle_project.run(flow(None, call("make", "create", id=1)))
        page = await console.follow(await console.sees("/inbox", run.id), f"Review make in {run.id}")
        assert "A server needs a login" in page.text and "chainstay login acme" in page.text

        async def tried():  # The worker tries by itself too, when it sees the new connections file.
            shown = await console.sees(page.url, "Try again now")
            return (await console.submit(shown, do="login", status=None)).status == 200

        await until(tried)
        await console.sees(page.url, "Decided so far")
        assert "chainstay login acme" in (await console.sees(page.url, "A server needs a login")).text
    assert server.calls == []


async def test_a_decision_made_with_no_worker_leaves_the_inbox_and_is_acted_on_later(idle_project, ledger):
    async with idle_project.worker():
        run = await idle_project.run(flow(ledger, call("write", "create", id=1, note="x" * 50_000), writes="ask"))
    async with serving(idle_project) as console:
        page = await console.follow(await console.sees("/inbox", run.id), f"Review write in {run.id}")
        (whole,) = (await console.http.get(page.links["Download all of it"])).json()
        assert len(whole["arguments"]["note"]) == 50_000
        assert "The decision is stored" in (await console.submit(page, do="approve")).text
        assert run.id not in (await console.get("/inbox")).text
        await console.submit(page, do="deny", status=409)
    async with idle_project.worker():
        assert (await idle_project.wait(run.id, for_people=True)).status == "completed"
    assert called(ledger, "create") == [1]


async def test_a_catchers_rows_are_found_too(idle_project, console, ledger):
    fallback = each("fallback", "create", catches=["first"], recover=True)
    run = await idle_project.run(flow(ledger, call("first", "fail", message="no"), fallback, writes="ask"), rows=ids(2))
    await console.submit(await console.get(wait_page(run)), {"row.1": "approve", "row.2": "approve"}, do="marked")
    await idle_project.wait(run.id, for_people=True)
    assert len((await console.get(f"/runs/{run.id}", step="fallback", outcome="succeeded")).rows) == 2


@pytest.mark.parametrize("kind", ["steps", "once", "table"])
async def test_the_calls_inside_a_loop_are_shown_and_decided_by_row(idle_project, console, ledger, kind):
    save = call("save", "create", id="{{ row.id }}") | {"continue_on_error": True}
    loop = {"id": "each", "type": "flow", "for_each": "{{ rows }}", "steps": [save]}
    if kind == "once":
        loop |= {"once": "{{ row.id }}", "where": "row.id == 1"}
    elif kind == "table":
        loop |= {"for_each": [1], "steps": [save | {"for_each": "{{ rows }}"}]}
    run = await idle_project.run(flow(ledger, loop, writes="ask"), rows=ids(3))
    page = await console.get(wait_page(run))
    assert {"_row": "2", "_connection": "acme", "_tool": "create", "id": "1"} in await console.table(page.links["CSV"])
    await console.submit(page, {"row.2": "approve"}, do="marked")
    await until(lambda: called(ledger, "create") == [1])
