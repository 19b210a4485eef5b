"""Events, state, webhooks and alerts, as the console shows them."""

import time
from datetime import datetime
from typing import get_args

from chainstay.protocol.messages import Options
from chainstay.runs import rows
from chainstay.runs.events import send_event
from chainstay.storage.entries import EntryState
from tests.support.flows import ids, value


def test_every_state_of_a_call_is_one_of_the_grids_outcomes():
    assert {rows._OUTCOME_OF[state] for state in get_args(EntryState)} < set(rows.OUTCOMES)


async def test_a_step_names_its_event_and_its_deadline(idle_project, console):
    name = idle_project.settings.task_queue
    paid = {"id": "paid", "type": "wait_for", "event": "paid", "deadline": "3d"}
    sent = {"id": "sent", "type": "wait_for", "event": "sent-{{ row.id }}", "for_each": "{{ rows }}"}
    run = await idle_project.start({"steps": [paid, sent]}, name=name, rows=ids(3))
    page = await console.sees(f"/runs/{run.id}", "paid is waiting for the event paid, until")
    times = [datetime.fromisoformat(given["datetime"]).timestamp() for tag, given in page.tags if tag == "time"]
    assert round((max(times) - time.time()) / 86_400, 2) == 3
    await console.sees("/", "Waiting for the event paid", flow=name)

    await send_event(idle_project.runs, run.id, "sent-0", "a parcel")
    await send_event(idle_project.runs, run.id, "paid")
    page = await console.sees(f"/runs/{run.id}", "sent is waiting for the event sent-1 and 1 more, with no deadline")
    assert page.rows == ["1 Succeeded 0 a parcel", "2 Waiting for sent-1 1", "3 Waiting for sent-2 2"]
    await idle_project.runs.get(run.id).cancel()
    await idle_project.wait(run.id)
    assert "waiting for" not in (await console.get(f"/runs/{run.id}", step="sent", row=2)).text.lower()


async def test_a_flow_shows_its_webhook_and_state_and_a_run_that_it_came_from_one(idle_project, console):
    name = idle_project.settings.task_queue
    webhook = {"verify": "token", "secret": "a-made-up-hook-secret"}
    idle_project.write({"webhook": webhook, "remember": {"last_id": 1200}, "steps": [value("x", x=1)]}, name)
    page = await console.get(f"/flows/{name}")
    assert f"POST {console.url}/hooks/{name}" in page.text and "remembers nothing yet" in page.text
    assert webhook["secret"] not in page.response.text

    run = await idle_project.runs.start(name, options=Options(webhook="digest"))
    await idle_project.wait(run.id)
    assert "State last_id 1200" in (await console.get(f"/flows/{name}")).text
    assert "From a webhook" in (await console.get(f"/runs/{run.id}")).text
    await console.sees("/", "From a webhook", flow=name)


async def test_a_run_shows_its_alert_and_that_it_failed(idle_project, console):
    idle_project.write({"steps": [{"id": "post", "type": "fail", "message": "Nobody is in"}]}, "alert")
    run = await idle_project.run({"on_failure": "alert", "steps": [{"id": "no", "type": "fail", "message": "Broken"}]})
    page = await console.sees(f"/runs/{run.id}", "alert Alert")
    assert "Nobody is in" in run.notes[0] and run.notes[0].replace("`", "") in page.text
    alert = await console.follow(page, "alert")
    assert "alert Failed Alert" in alert.text and run.id in alert.links
    assert "A failure starts alert" in (await console.get("/flows/flow")).text
