"""No fault, cancel or retry has a message batch paid for twice, and none passes `max_cost`."""

import threading
from collections import Counter

import pytest

from tests.support.batch_kills import double, three_kills
from tests.support.claude_batches import LOST
from tests.support.claude_script import CUT, by_turn, hold, reply, status
from tests.support.flows import ids
from tests.support.project import until
from tests.support.prompts import agent, batched, prompt_of, sizes

FINE = by_turn("Fine.")


def paid(api):
    return Counter(map(prompt_of, api.requests))


async def waiting(project, run_id):
    async def progress():
        step = (await project.runs.get(run_id).view()).record.steps.get("ask")
        return step and "batched" in (step.progress or ()) and step.progress

    return await until(progress)


async def test_three_kills_have_each_prompt_paid_for_once(idle_project, claude):
    await three_kills(idle_project, claude(double), 600)


@pytest.mark.parametrize(
    ("faults", "creations"),
    [
        ({"create": [CUT]}, 1),
        ({"create": [status(429), status(529)]}, 3),
        ({"create": [status(502)]}, 2),
        ({"create": [CUT], "list": [status(500), LOST], "results": [None, CUT]}, 1),
        ({"retrieve": [status(500), CUT, status(429)], "results": [CUT]}, 1),
    ],
)
async def test_a_fault_of_the_api_leads_to_one_batch(project, claude, faults, creations):
    api = claude(FINE)
    api.batches.faults = faults
    record = await project.run({"steps": [batched(timeout=1)]}, rows=ids(3))
    assert (record.output["succeeded"], sizes(api), api.batches.calls.count("create")) == (3, [3], creations)


@pytest.mark.parametrize("fault", [CUT, LOST], ids=["created", "not created"])
async def test_someone_elses_batch_of_the_same_size_is_not_taken_for_the_one_in_doubt(project, claude, fault):
    api = claude(FINE)
    body = {"model": "claude-sonnet-5-6", "max_tokens": 9, "messages": [{"role": "user", "content": "other"}]}
    api.batches.faults["create"] = [fault]
    api.batches.open.clear()
    run = await project.start({"steps": [batched(timeout=1)]}, rows=ids(1))
    await until(lambda: api.batches.calls)
    for size in (1, *[2] * 120):  # The list has more than one page.
        api.batches.add([{"custom_id": f"other-{n}", "params": body} for n in range(size)])
    api.batches.open.set()

    record = await project.wait(run.id)

    assert (record.output["succeeded"], paid(api)["0"], record.usage["input_tokens"]) == (1, 1, 10)


@pytest.mark.parametrize(("faults", "code"), [([status(401)], "auth"), ([status(429)] * 3, "rate_limited")])
async def test_a_batch_that_cannot_be_created_fails_the_step_until_a_retry(project, claude, faults, code):
    api = claude(FINE)
    api.batches.faults["create"] = list(faults)
    failed = await project.run({"steps": [batched()]}, rows=ids(3))
    assert (failed.error.code, len(api.batches.calls)) == (code, len(faults))
    assert ((await project.retry(failed.id)).output["succeeded"], sizes(api)) == (3, [3])


async def test_a_retry_takes_up_a_batch_that_could_not_be_followed_and_from_asks_afresh(project, claude):
    api = claude(FINE)
    api.batches.faults["retrieve"] = [status(403)]
    failed = await project.run({"steps": [batched()]}, rows=ids(3))
    assert "cannot be followed" in failed.error.message
    assert ((await project.retry(failed.id)).output["succeeded"], sizes(api)) == (3, [3])
    assert ((await project.retry(failed.id, from_step="ask")).cost_usd, sizes(api)) == (0.00021, [3, 3])


async def test_a_wait_holds_no_worker_and_a_cancel_leaves_a_retry_only_what_was_not_answered(project, claude):
    api = claude(FINE)
    api.batches.open.clear()
    run = await project.start({"steps": [batched(for_each=ids(5))]})
    assert await waiting(project, run.id) == {"phase": "calling", "total": 5, "done": 0, "failed": 0, "batched": 5}

    async def is_idle():
        return not (await project.runs.client.get_workflow_handle(run.id).describe()).raw_description.pending_activities

    await until(is_idle)
    api.batches.work(api.batches.made[0], 3)
    await run.cancel()
    assert ((await project.wait(run.id)).status, api.batches.made[0].cancelled) == ("cancelled", True)

    api.batches.open.set()
    project.write({"steps": [batched(for_each=ids(6)[:0:-1])]})  # The rows move, one goes and one comes.
    record = await project.retry(run.id, reload=True)
    assert (record.output["succeeded"], paid(api), sizes(api)) == (5, Counter("012345"), [5, 3])
    assert record.cost_usd == pytest.approx(api.dollars)


async def test_a_cancel_during_its_creation_cancels_the_batch(project, claude):
    api, answered = claude(FINE), threading.Event()
    api.batches.open.clear()
    api.batches.faults["create"] = [hold(answered)]
    run = await project.start({"steps": [batched()]}, rows=ids(2))
    await until(lambda: api.batches.made)
    await run.cancel()
    threading.Timer(2, answered.set).start()
    assert ((await project.wait(run.id)).status, api.batches.made[0].cancelled) == ("cancelled", True)


async def test_a_cap_that_is_ample_for_short_replies_takes_two_batches(project, claude):
    api = claude(lambda request: reply("Hi.", usage={"output_tokens": 300 if prompt_of(request) == "199" else 5}))
    record = await project.run({"max_cost": 0.15, "steps": [batched()]}, rows=ids(200))
    assert (record.output["succeeded"], sizes(api)[:2], record.cost_usd) == (200, [7, 193], pytest.approx(api.dollars))
    assert +(paid(api) - Counter(map(str, range(200)))) == {"199": len(sizes(api)) - 2}  # It was cut off at first.


async def test_a_cap_that_is_too_low_stops_the_run_without_a_trail_of_tiny_batches(project, claude):
    api = claude(by_turn(reply("Hi.", usage={"output_tokens": 20})))
    record = await project.run({"max_cost": 0.03, "steps": [batched()]}, rows=ids(400))
    assert (record.error.code, 0.02 < api.dollars <= 0.03, len(sizes(api)) < 8) == ("too_large", True, True)


async def test_batches_and_plain_requests_stop_at_one_cap_and_go_on_under_a_higher_one(project, claude):
    api = claude(by_turn(reply("Hi.", usage={"input_tokens": 50, "output_tokens": 990})))
    plain = agent(id="plain", connections=[], needs=[], for_each=ids(2), max_tokens=1000)
    steps = [batched(max_tokens=1000, continue_on_error=True), plain]

    stopped = await project.run({"max_cost": 0.043, "steps": steps}, rows=ids(10))
    assert (stopped.error.code, 0.03 < api.dollars <= 0.043) == ("too_large", True)

    project.write({"max_cost": 0.075, "steps": steps})
    record = await project.retry(stopped.id, reload=True)
    assert (record.status, record.cost_usd, api.dollars) == ("completed", 0.07, pytest.approx(0.07))
