"""`max_cost`, judged by the stand-in's own bill. An output token costs $0.00001."""

import asyncio
import threading
from collections import Counter

import pytest

from chainstay.engine.batch_context import BatchContext
from chainstay.protocol.interrupts import NeedsMoreTimeError
from tests.support.claude_script import CUT, by_turn, hold, reply, status, tool_use
from tests.support.flows import flow, ids, sub_flow, value
from tests.support.project import until
from tests.support.prompts import agent, message

CENT = {"input_tokens": 50, "output_tokens": 990}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}}


def ask(**fields):
    return agent(connections=[], **fields)


def rows(**fields):
    return ask(**{"for_each": "{{ rows }}", "prompt": "Row {{ row.id }}", **fields})


def a_cent_each(_):
    return reply("Hi.", usage=CENT, delay=0.01)


def assert_stopped(record, api, cap):
    """The cap was neither passed, nor left with room for another reply."""
    assert (record.status, record.error.code, "`max_cost`" in record.error.message) == ("failed", "too_large", True)
    assert cap - 0.011 < api.dollars <= cap


@pytest.mark.parametrize("max_tokens", [1000, 32_000])
async def test_rows_stop_at_the_cap_and_go_on_under_a_higher_one(project, claude, max_tokens):
    api = claude(a_cent_each)
    steps = [rows(max_tokens=max_tokens, continue_on_error=True)]

    stopped = await project.run({"max_cost": 0.075, "steps": steps}, rows=ids(12))
    assert_stopped(stopped, api, 0.075)
    assert (stopped.cost_usd, stopped.steps["ask"].rows.succeeded) == (0.07, 7)
    assert_stopped(await project.retry(stopped.id), api, 0.075)

    project.write({"max_cost": 0.13, "steps": steps})
    record = await project.retry(stopped.id, reload=True)
    assert (record.status, record.cost_usd, record.output["succeeded"]) == ("completed", 0.12, 12)
    assert set(Counter(each["messages"][0]["content"] for each in api.requests).values()) == {1}


async def test_parallel_steps_and_sub_flows_share_the_cap_and_nothing_goes_on_from_it(project, claude):
    api = claude(a_cent_each)
    project.write({"max_cost": 50, "steps": [ask(continue_on_error=True), ask(id="again")]}, "inner")
    steps = [
        rows(max_tokens=1000),
        sub_flow("inner", "inner", for_each="{{ rows }}", needs=[], continue_on_error=True),
        value("fallback", a=1) | {"catches": ["ask", "inner"], "recover": True},
    ]
    record = await project.run({"max_cost": 0.095, "steps": steps}, rows=ids(10))
    assert_stopped(record, api, 0.095)
    assert (record.steps["fallback"].status, record.cost_usd) == ("pending", pytest.approx(api.dollars))


async def test_steps_in_place_stop_at_the_cap_and_their_costs_add_up_over_a_retry(project, claude):
    api = claude(a_cent_each)
    inner = [ask(continue_on_error=True), ask(id="each", for_each=[1, 2], continue_on_error=True)]
    steps = [{"id": "loop", "type": "flow", "for_each": "{{ rows }}", "steps": inner, "continue_on_error": True}]

    stopped = await project.run({"max_cost": 0.071, "steps": steps}, rows=ids(4))
    assert_stopped(stopped, api, 0.071)
    assert stopped.cost_usd == pytest.approx(api.dollars)

    project.write({"max_cost": 1, "steps": steps})
    record = await project.retry(stopped.id, reload=True)
    assert (record.status, record.cost_usd, len(api.requests)) == ("completed", 0.12, 12)


async def test_a_sub_flows_own_cap_stops_only_that_sub_flow(project, claude):
    api = claude(a_cent_each)
    project.write({"max_cost": 0.012, "steps": [ask(), ask(id="again")]}, "inner")
    steps = [sub_flow("inner", "inner", for_each="{{ rows }}", continue_on_error=True), ask()]

    record = await project.run({"max_cost": 1, "steps": steps}, rows=ids(2))

    assert (record.status, record.cost_usd, len(api.requests)) == ("completed", 0.03, 3)
    assert "`max_cost` of inner" in record.steps["inner"].rows.first_error


async def test_an_agent_is_stopped_between_turns_and_carries_on_from_there(project, claude, ledger):
    api = claude(by_turn(*(reply(tool_use("create", {"id": n}), usage=CENT) for n in range(4)), "Done."))
    stopped = await project.run(flow(ledger, agent(), max_cost=0.05))
    assert (stopped.error.code, 0 < api.dollars <= 0.05) == ("too_large", True)

    project.write(flow(ledger, agent(), max_cost=1))
    record = await project.retry(stopped.id, reload=True)

    assert (record.output["text"], len(api.requests), len(ledger.calls("create"))) == ("Done.", 5, 4)


async def test_a_cheap_run_is_not_refused_for_its_max_tokens_and_an_ample_cap_changes_nothing(project, claude):
    api = claude(by_turn("Hi."))
    assert (await project.run({"max_cost": 0.01, "steps": [rows()]}, rows=ids(10))).status == "completed"
    assert max(each["max_tokens"] for each in api.requests) < 1000
    await project.run({"max_cost": 10, "steps": [rows()]}, rows=ids(3))
    assert [each["max_tokens"] for each in api.requests[10:]] == [32_000] * 3


@pytest.mark.parametrize("late", [0, 1], ids=["at once", "by the next activity"])
async def test_a_reply_that_is_cut_off_at_a_lowered_limit_is_asked_for_again(project, claude, monkeypatch, late):
    api, interrupts = claude(by_turn(reply("Long.", usage={"output_tokens": 9000}))), [NeedsMoreTimeError(600)] * late

    def need_time(*_):
        if api.requests and interrupts:
            raise interrupts.pop()

    monkeypatch.setattr(BatchContext, "need_time", need_time)
    record = await project.run({"max_cost": 0.5, "steps": [rows()]}, rows=ids(1))
    assert (record.status, [each["max_tokens"] for each in api.requests]) == ("completed", [4096, 16_384])
    assert record.cost_usd == pytest.approx(api.dollars)


async def test_a_reply_that_needs_more_than_is_left_stops_the_run(project, claude):
    api = claude(by_turn(reply("Long.", usage={"output_tokens": 9000})))
    record = await project.run({"max_cost": 0.02, "steps": [ask()]})
    assert_stopped(record, api, 0.02)
    assert (len(api.requests), record.cost_usd) == (1, pytest.approx(api.dollars))


async def test_a_broken_reply_counts_in_full_and_a_refused_request_not_at_all(project, claude):
    api = claude([status(529), status(500), *[reply("Hel", CUT, usage=CENT)] * 9])
    step = ask(max_tokens=1000, retry={"attempts": 9, "initial_interval": "10ms"})
    record = await project.run({"max_cost": 0.032, "steps": [step]})
    assert_stopped(record, api, 0.032)
    assert "got no whole answer may have cost $0.03" in record.error.message


async def test_input_that_a_gateway_adds_is_allowed_for(project, claude):
    api = claude(by_turn(reply("Hi.", usage={"input_tokens": 5000})))
    record = await project.run({"max_cost": 0.035, "steps": [rows(concurrency=1)]}, rows=ids(5))
    assert_stopped(record, api, 0.035)


@pytest.mark.parametrize(
    ("prompt", "status"),
    [("word " * 6000, "completed"), ([PDF], "completed"), ("é" * 15_000, "failed")],
    ids=["long", "document", "dear"],
)
async def test_a_prompt_whose_size_would_pass_the_cap_is_counted_first(project, claude, prompt, status):
    api = claude(["Hi."])
    record = await project.run({"max_cost": 0.04, "steps": [ask(prompt=prompt)]})
    assert (record.status, len(api.counted), len(api.requests)) == (status, 1, int(status == "completed"))


async def test_a_cap_that_is_added_at_a_retry_counts_what_was_spent_before(project, claude):
    api = claude([a_cent_each, a_cent_each, status(400)])
    steps = [ask(), ask(id="second"), ask(id="third")]
    failed = await project.run({"steps": steps})
    project.write({"max_cost": 0.021, "steps": steps})
    assert_stopped(await project.retry(failed.id, reload=True), api, 0.021)


@pytest.mark.parametrize(
    ("step", "said"), [(ask(model="house-model"), "No price is known"), (message(via="connector"), "`via: worker`")]
)
async def test_a_request_whose_cost_has_no_bound_is_not_sent(project, claude, step, said):
    api = claude([])
    record = await project.run({"max_cost": 100, "steps": [step | {"continue_on_error": True}]})
    assert (record.error.code, said in record.error.message, api.requests) == ("blocked", True, [])


async def test_two_workers_share_the_cap_and_what_a_killed_one_had_sent_still_counts(idle_project, claude):
    project, killed = idle_project, threading.Event()
    api = claude(lambda _: reply("Hi.", hold(killed), usage=CENT))
    project.write({"max_cost": 0.125, "steps": [rows(max_tokens=1000, concurrency=4)]})
    worker = project.spawn_worker()
    run_id = (await project.start(None, rows=ids(20))).id
    await until(lambda: len(api.requests) == 4)
    worker.kill()
    await asyncio.to_thread(worker.wait)
    killed.set()

    async with project.worker(), project.worker():
        record = await project.wait(run_id)

    assert_stopped(record, api, 0.125)
    assert record.steps["ask"].rows.succeeded == 8
