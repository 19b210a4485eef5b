"""`wait_for`, and the three ways in which an event reaches it."""

import asyncio
from decimal import Decimal

import pytest

from chainstay.engine.wait_links import read_link
from chainstay.errors import ChainstayError
from chainstay.runs.events import RunEndedError, UnknownCallbackError, deliver_callback, send_event
from tests.support.flows import call, called, create, each, flow, ids, sub_flow, value
from tests.support.project import until

TUNING = "chainstay.engine.first_state.TUNING"
WEB = "https://flows.example"


def wait_for(event="paid", **fields):
    return {"id": "wait", "type": "wait_for", "event": event, **fields}


def give_address(number=0):
    return call("ask", "create", id=number, note="{{ run.callback_url }}")


@pytest.fixture
def project(project):
    runtime = project.runs.runtime
    runtime.settings = runtime.settings.model_copy(update={"web_url": WEB})
    return project


async def listening(handle, count=1):
    async def is_so():
        view = await handle.view()
        progress = (step.progress or {} for step in view.record.steps.values())
        return not view.behind and any(each.get("listening") == count for each in progress)

    await until(is_so)


def tokens(ledger):
    notes = {each["arguments"]["id"]: each["arguments"]["note"] for each in ledger.calls("create")}
    assert all(note.startswith(f"{WEB}/callbacks/") and len(note) < 220 for note in notes.values())
    return {number: note.rpartition("/")[2] for number, note in notes.items()}


async def test_a_callback_ends_the_wait_and_a_repeated_one_changes_nothing(project, ledger):
    handle = await project.start(flow(ledger, give_address(), wait_for(deadline="30d")))
    await listening(handle)
    found = await project.runs.client.get_workflow_handle(handle.id).describe()
    assert not found.raw_description.pending_activities

    token, amount = tokens(ledger)[0], Decimal("12345678901234567.89")
    assert await deliver_callback(project.runs, token, "another", 1)
    assert await deliver_callback(project.runs, token, "paid", {"amount": amount})
    assert not await deliver_callback(project.runs, token, "paid", {"amount": 2})
    assert await handle.output(await handle.wait()) == {"result": {"amount": amount}}
    assert not await deliver_callback(project.runs, token, "paid", 3)
    with pytest.raises(RunEndedError):
        await deliver_callback(project.runs, token, "later", 3)


async def test_an_address_serves_one_run_and_decides_nothing(project, ledger):
    project.write(flow(ledger, give_address("{{ input.id }}"), {"id": "ok", "type": "approval", "message": "?"}))
    first, _ = [await project.run(None, {"id": number}) for number in (1, 2)]
    found = tokens(ledger)
    for forged in (found[1][:-1] + "x", f"{found[2].partition('.')[0]}.{found[1].partition('.')[2]}", "", "é"):
        with pytest.raises(UnknownCallbackError):
            await deliver_callback(project.runs, forged, "paid")
    assert await read_link(project.runs.runtime.blobs, f"cswait-{found[1]}") is None
    await deliver_callback(project.runs, found[1], "decide", {"action": "approve"})
    assert (await project.wait(first.id)).waiting == first.waiting


@pytest.mark.parametrize("arguments", [[{"event": "paid", "value": 7}], [{"name": "paid", "value": 7}], ["paid", 7]])
@pytest.mark.parametrize("early", [True, False])
async def test_temporals_signal_delivers_an_event_and_a_bad_one_is_dropped(project, arguments, early):
    handle = await project.start(flow(None, wait_for(delay_before=0.5 * early)))
    if not early:
        await listening(handle)
    workflow = project.runs.client.get_workflow_handle(handle.id)
    for bad in ([], [5], [{"value": 1}], ["x" * 300]):
        await workflow.signal("event", args=bad)
    await workflow.signal("event", args=arguments)
    assert (await project.wait(handle.id)).output == {"result": 7}


async def test_an_event_that_comes_early_is_kept_and_costs_no_history(project):
    record = await project.run(flow(None, {"id": "ok", "type": "approval", "message": "?"}, wait_for()))
    workflow = project.runs.client.get_workflow_handle(record.id)
    before = (await workflow.describe()).history_length
    assert [await send_event(project.runs, record.id, "paid", number) for number in (1, 2)] == [True, False]
    assert (await workflow.describe()).history_length == before
    assert (await project.decide(record.id, "approve")).output == {"result": 1}


async def test_the_deadline_fails_the_step_and_a_retry_finds_an_event_that_came_late(project, ledger):
    record = await project.run(flow(ledger, give_address(), wait_for(deadline="300ms")))
    assert (record.error.code, record.error.step) == ("timeout", "wait") and "paid" in record.error.message
    assert await deliver_callback(project.runs, tokens(ledger)[0], "paid", "late")
    assert ((await project.retry(record.id)).output, called(ledger, "create")) == ({"result": "late"}, [0])


async def test_every_row_waits_at_once_for_its_own_event(project, ledger):
    step = wait_for("paid-{{ row.id }}", for_each="{{ rows }}", concurrency=2)
    handle = await project.start(flow(ledger, step, each("ship", "create", over="steps.wait.rows")), rows=ids(620))
    await listening(handle, 620)
    await send_event(project.runs, handle.id, "paid-619", {"amount": 619})
    await listening(handle, 619)
    for start in range(0, 619, 20):
        numbers = range(start, min(start + 20, 619))
        await asyncio.gather(*(send_event(project.runs, handle.id, f"paid-{n}", {"amount": n}) for n in numbers))
    record = await project.wait(handle.id)
    assert [row["amount"] for row in record.output["rows"]] == called(ledger, "create") == list(range(620))


async def test_rows_whose_events_never_come_time_out_together(project):
    step = wait_for("paid-{{ row.id }}", for_each="{{ rows }}", deadline="1s", continue_on_error=True, concurrency=1)
    record = await project.run(flow(None, {"id": "ok", "type": "approval", "message": "?"}, step), rows=ids(200))
    await send_event(project.runs, record.id, "paid-7", 1)
    counts = (await project.decide(record.id, "approve")).steps["wait"].rows
    assert (counts.succeeded, counts.errors) == (1, {"timeout": 199})


@pytest.mark.parametrize("once", [{}, {"once": "{{ row.id }}"}])
async def test_each_sub_flow_has_its_own_address_and_sees_its_parents_events(project, ledger, monkeypatch, once):
    monkeypatch.setattr(f"{TUNING}.long_history", 50)
    monkeypatch.setattr(f"{TUNING}.longest_history", 70)
    monkeypatch.setattr("chainstay.workflows.interpreter._CHILD_PATIENCE", 0.05)
    steps = give_address("{{ input.id }}"), wait_for(), wait_for("go") | {"id": "go"}
    project.write(flow(ledger, *steps, output="{{ steps.wait.result ~ steps.go.result }}"), "inner")
    step = sub_flow("sub", "inner", for_each="{{ rows }}", input="{{ row }}", **once)
    handle = await project.start(flow(None, step), rows=ids(3))
    await until(lambda: len(ledger.calls("create")) == 3)
    for number, token in tokens(ledger).items():
        await deliver_callback(project.runs, token, "paid", "abc"[number])
    await send_event(project.runs, handle.id, "go", "!")
    assert [row["sub"] for row in (await project.wait(handle.id)).output["rows"]] == ["a!", "b!", "c!"]
    assert called(ledger, "create") == [0, 1, 2]


async def test_a_flood_of_events_does_not_outgrow_the_history(project, monkeypatch):
    monkeypatch.setattr(f"{TUNING}.long_history", 60)
    steps = wait_for(), {"id": "ok", "type": "approval", "message": "?"}
    handle = await project.start(flow(None, *steps))
    await listening(handle)
    await send_event(project.runs, handle.id, "paid")
    await project.wait(handle.id)
    for _ in range(150):
        await send_event(project.runs, handle.id, "paid")
    workflow = project.runs.client.get_workflow_handle(handle.id)
    await workflow.query("status")
    assert (await workflow.describe()).history_length < 150
    assert (await project.decide(handle.id, "approve")).status == "completed"


async def test_bad_events_are_refused(project):
    handle = await project.start(flow(None, wait_for()))
    await listening(handle)
    for name, given, code in [("", 1, "invalid_input"), ("a\nb", 1, "invalid_input"), ("a", "x" * 2**20, "too_large")]:
        with pytest.raises(ChainstayError) as raised:
            await send_event(project.runs, handle.id, name, given)
        assert raised.value.code == code
    await handle.cancel()
    assert (await project.wait(handle.id)).status == "cancelled"


async def test_a_dry_run_does_not_wait(project):
    record = await project.run(flow(None, wait_for(), value("after", x="{{ steps.wait.result }}")), dry_run=True)
    assert (record.status, record.steps["wait"].status) == ("completed", "skipped")


async def test_a_worker_that_knows_no_address_refuses_before_the_first_call(project, ledger):
    project.runs.runtime.settings = project.settings
    record = await project.run(flow(ledger, create("first", 1), give_address()))
    assert "CHAINSTAY_WEB_URL" in record.error.message and ledger.calls() == []


async def test_send_from_the_command_line(project):
    handle = await project.start(flow(None, wait_for()))
    await listening(handle)
    status = await asyncio.to_thread(project.cli, "status", handle.id)
    assert "waiting for the event paid" in status.stdout + status.stderr
    sent = await asyncio.to_thread(project.cli, "send", handle.id, "paid", "--value", '{"ok": true}')
    assert (sent.returncode, (await project.wait(handle.id)).output) == (0, {"result": {"ok": True}})
