"""The console in headless Chromium, judged by the MCP server's ledger."""

import csv
import re

import pytest
import xlsxwriter
from playwright.async_api import expect

from chainstay import limits
from chainstay.clients.tables import read_rows
from tests.support.browser import PHONE
from tests.support.console import TOKEN, link_from, open_ui, tell_by_http
from tests.support.flows import call, called, each, flow, ids
from tests.support.project import until
from tests.support.servers import free_port
from tests.support.workers import Deployed

expect.set_options(timeout=60_000)
MARKUP = "</textarea></option><img src=x onerror=alert(1)>\"'`<b>`"
REVIEW = {
    "id": "review",
    "type": "approval",
    "for_each": "{{ rows }}",
    "message": "Create {{ row.id }}?",
    "edit": {"id": {"type": "integer", "maximum": 99}},
    "notify": "tell",
}


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def mark(page, row, decision):
    return page.get_by_role("radiogroup", name=f"Decision on row {row}", exact=True).get_by_label(decision).check()


def shows(page, words):
    return expect(page.locator("main")).to_contain_text(words, use_inner_text=True)


async def download(page, words, folder):
    async with page.expect_download() as started:
        await page.locator(".toolbar").get_by_role("link", name=words).click()
    file = await started.value
    await file.save_as(folder / file.suggested_filename)
    return folder / file.suggested_filename


async def test_a_spreadsheet_goes_from_upload_to_download(idle_project, ledger, visit, tmp_path):
    write = each("write", "create", continue_on_error=True, into="made")
    write["arguments"]["note"] = "{{ input.note }} {{ row.name }}"
    idle_project.write(flow(ledger, write, inputs={"note": {"type": "string"}}), "import")
    people = [(number, f"Zoë {number}") for number in range(1, 60)] + [(60, "=1+1")]
    with xlsxwriter.Workbook(tmp_path / "people.xlsx", {"strings_to_formulas": False}) as book:
        sheet = book.add_worksheet()
        for line, cells in enumerate([("id", "name"), *people]):
            sheet.write_row(line, 0, cells)

    _, found = await open_ui(idle_project, "--port", 0)
    page = await visit(found["console"])
    assert "token" not in page.url
    await page.get_by_role("link", name="Flows", exact=True).click()
    await page.get_by_role("link", name="import").click()
    await page.get_by_label("Table", exact=True).set_input_files(tmp_path / "people.xlsx")
    await page.get_by_label("note").fill("From")
    await button(page, "Dry run").click()
    await shows(page, "write would make 60 calls")
    await shows(page, '{"id":1,"note":"From Zoë 1"}')
    assert ledger.calls("create") == []

    ledger.fault(tool="create", where={"id": 7}, refuse="No such person")
    ledger.fault(tool="create", where={"id": 60}, hold=True)
    await button(page, "Start the real run").dblclick()
    await shows(page, "59 of 60")
    ledger.clear_faults()
    await expect(page.locator("h1")).to_contain_text("Completed")
    sent = {each["arguments"]["id"]: each["arguments"]["note"] for each in ledger.calls("create")}
    assert sent == {number: f"From {name}" for number, name in people if number != 7}
    assert len(ledger.calls("create")) == 59

    rows = list(read_rows(await download(page, "xlsx", tmp_path)))
    assert [(row["id"], row["name"]) for row in rows] == people
    assert [row["id"] for row in rows if not row["_success"]] == [7]
    assert ",'=1+1," in (await download(page, "CSV", tmp_path)).read_text()
    await page.get_by_label("Outcome").select_option("failed")
    await expect(page.locator("[data-rows] tr")).to_have_count(1)
    with (await download(page, "CSV", tmp_path)).open(encoding="utf-8-sig") as file:
        assert [(row["id"], row["_error_code"]) for row in csv.DictReader(file)] == [("7", "tool_error")]


async def test_a_reviewer_with_only_a_link_decides_rows_on_a_phone_through_restarts(idle_project, ledger, web, visit):
    port = free_port()

    async def start():
        worker = await Deployed(idle_project, "--web", port, env={"CHAINSTAY_WEB_TOKEN": TOKEN}).ready()
        await worker.said("The console is at")
        return worker.process

    tell_by_http(idle_project, web)
    worker = await start()
    run = await idle_project.run(flow(ledger, REVIEW, each("write", "create", over="steps.review.rows")), rows=ids(5))
    page = await visit(await link_from(web), **PHONE)
    await shows(page, "5 rows need your approval")
    assert await page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]

    cell = page.get_by_label("id of row 2")
    await cell.fill("2o")
    await expect(cell).to_have_accessible_description(re.compile("integer"))
    await cell.press("Enter")
    await button(page, "Send 1 decision").click()
    await shows(page, "A correction does not fit")
    await cell.fill("20")
    await expect(cell).to_have_accessible_description("")
    await mark(page, 1, "Approve")
    await mark(page, 3, "Reject")
    await page.get_by_label("Reason for row 3").fill("A duplicate")
    await page.get_by_label("Your name").fill("Ann")

    worker.kill()  # What has been entered outlasts this.
    worker.wait()
    await button(page, "Send 3 decisions").click()
    await shows(page, "What you entered is still here")
    worker = await start()
    async with page.expect_response(lambda answer: answer.request.method == "POST" and answer.ok):
        await button(page, "Send 3 decisions").dblclick()
    worker.kill()  # And what has been sent outlasts this.
    worker.wait()
    await page.close()
    await start()
    page = await visit(await link_from(web), **PHONE)
    await shows(page, "2 rows need your approval")
    await page.get_by_label("Your name").fill("Ann")
    await shows(page, "Ann (by link): approved 2 rows, rejected 1 row")
    await mark(page, 5, "Reject")
    await button(page, "Approve the other row").click()
    await shows(page, "This has been decided")

    assert (await idle_project.wait(run.id, for_people=True)).status == "completed"
    assert called(ledger, "create") == [0, 3, 20]
    lines = [line for line in await idle_project.audit(run.id) if (line["kind"], line["step"]) == ("call", "review")]
    assert [(line["decision"], line["reason"], line["edits"]) for line in lines[1:3]] == [
        ("approve", None, {"id": {"from": "1", "to": 20}}),
        ("deny", "A duplicate", None),
    ]
    assert {line["decided_by"] for line in lines} == {"Ann (by link)"}
    await page.goto(f"http://127.0.0.1:{port}/runs/{run.id}")
    await expect(page.locator("h1")).to_have_text("Sign in")


async def test_the_keyboard_alone_signs_in_and_decides(idle_project, console, ledger, visit):
    async def press(words):
        for _ in range(40):
            await page.keyboard.press("Tab")
            if words in await page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.innerText"):
                return await page.keyboard.press("Enter")
        pytest.fail(f"Tab does not reach {words}")

    run = await idle_project.run(flow(ledger, each("write", "create"), writes="ask"), rows=ids(2))
    page = await visit(f"{console.url}/runs/{run.id}")
    await expect(page.get_by_label("Your name")).to_be_focused()
    for typed, key in (("Bo", "Tab"), (TOKEN, "Enter")):
        await page.keyboard.type(typed)
        await page.keyboard.press(key)
    await shows(page, "Review")
    await press("Review")
    await expect(button(page, "Mark rows to decide them")).to_be_disabled()
    await page.get_by_role("radio", name="Leave").last.focus()
    await page.keyboard.press("ArrowRight")
    await press("Send 1 decision")
    await shows(page, "Bo: approved 1 row")
    await until(lambda: ledger.calls("create"))
    assert called(ledger, "create") == [1]


async def test_a_refused_form_keeps_its_file_and_shows_hostile_text_as_text(
    idle_project, console, ledger, visit, monkeypatch
):
    monkeypatch.setattr(limits, "UPLOAD_BYTES", limits.MB)
    write = each("write", "create", arguments={"id": 1, "note": "{{ row.day }}"})
    ask = REVIEW | {"message": MARKUP, "edit": {MARKUP: {"type": "string", "maxLength": 3}}, "notify": None}
    idle_project.write(flow(ledger, write, ask, columns={"day": "date"}))
    page = await visit(f"{console.url}/flows/flow?token={TOKEN}")

    async def upload(content):
        await page.locator("#rows").set_input_files({"name": "<img src=x>.csv", "mimeType": "", "buffer": content})
        await button(page, "Start now").click()

    await upload(b"day\n" + b"x" * limits.MB)
    await shows(page, "larger than the limit of 1 MB")
    quoted = MARKUP.replace('"', '""')
    await upload(f'id,day,"{quoted}"\n1,2/1/2027,"{quoted}"\n'.encode())
    await expect(page.get_by_role("alert")).to_contain_text(re.compile("<img src=x>.csv.*“Dates"))
    await page.get_by_label("Dates").select_option("dmy")
    await button(page, "Start now").click()
    await page.get_by_role("link", name="Review", exact=True).click()
    assert [each["arguments"]["note"] for each in ledger.calls("create")] == ["2027-01-02"]

    cell = page.locator(".editor input").first
    await expect(cell).to_have_value(MARKUP)
    await cell.fill(MARKUP * 2)
    await expect(cell).to_have_attribute("aria-invalid", "true")
    await button(page, "Send 1 decision").click()
    await shows(page, "A correction does not fit")
    assert await page.locator("main :is(img, b)").count() == 0


async def test_another_sites_page_cannot_use_a_visitors_session(idle_project, console, ledger, web, visit):
    run = await idle_project.run(flow(ledger, call("write", "create", id=1), writes="ask"))
    page, wait = await visit(f"{console.url}/?token={TOKEN}"), run.waiting[0].id
    form = f'<form method=post action="{console.url}/inbox/{run.id}?wait={wait}"><input name=wait value={wait}>'
    await page.route(
        web.url, lambda route: route.fulfill(content_type="text/html", body=form + "<button name=do value=approve>Win")
    )
    await page.goto(web.url)  # Another port of the same host, to which the browser does send the cookie.
    await button(page, "Win").click()
    await shows(page, "came from another site's page")
    assert (await idle_project.wait(run.id)).waiting == run.waiting
