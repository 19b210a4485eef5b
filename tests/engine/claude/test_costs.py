"""What a step and a run say they have cost. Sonnet 5.6 takes $2 and $10 for a million tokens in and out."""

import threading

import pytest

from chainstay.protocol.record import Record
from tests.support.claude_script import CUT, by_turn, hold, reply, status, tool_use
from tests.support.flows import flow, ids, sub_flow, value
from tests.support.project import until
from tests.support.prompts import agent

CENT = {"input_tokens": 2500, "output_tokens": 500}


async def test_steps_add_up_to_the_run_through_rows_turns_and_sub_flows(project, claude, ledger):
    claude(by_turn(reply(tool_use("get", {"id": 1}), usage=CENT), reply("Done.", usage=CENT)))
    project.write(flow(ledger, agent(model="claude-opus-5-6")), "inner")
    steps = [agent(for_each="{{ rows }}"), sub_flow("inner", "inner"), value("plain", a=1)]

    record = await project.run(flow(ledger, *steps), rows=ids(3))

    assert [step.cost_usd for step in record.steps.values()] == [0.06, 0.04, 0]
    assert (record.cost_usd, [name for name in record.usage if not name.endswith("_tokens")]) == (0.1, [])


@pytest.mark.parametrize(
    ("model", "usage", "cost"),
    [
        ("claude-sonnet-5-6", {"cache_creation_input_tokens": 10**5, "cache_read_input_tokens": 10**5}, 0.27),
        ("claude-haiku-5-5", {"input_tokens": 50_000}, 0.00525),
        ("claude-haiku-5-5", {"input_tokens": 200_000}, 0.10125),  # A long prompt has five times the rates.
    ],
)
async def test_cached_tokens_and_long_prompts_have_their_own_rates(project, claude, model, usage, cost):
    claude([reply("Hi.", usage=CENT | usage)])
    record = await project.run({"steps": [agent(connections=[], model=model)]})
    assert record.cost_usd == record.output["cost_usd"] == cost


async def test_failed_attempts_count_and_a_retry_adds_to_them(project, claude):
    claude([reply("Hel", CUT, usage=CENT), status(529), reply("Hel", stop="max_tokens", usage=CENT), "Hello."])
    failed = await project.run({"steps": [agent(connections=[])]})
    record = await project.retry(failed.id)
    assert (failed.cost_usd, record.cost_usd, record.steps["ask"].cost_usd) == (0.01501, 0.01508, 0.01508)


@pytest.mark.parametrize("rows", [{}, {"for_each": [1]}], ids=["single", "table"])
async def test_a_sub_flow_that_is_cancelled_has_still_cost_something(project, claude, rows):
    api = claude([reply("Hi.", usage=CENT), reply(hold(threading.Event()))])
    project.write({"steps": [agent(connections=[]), agent(id="stuck", connections=[])]}, "inner")
    run = await project.start({"steps": [sub_flow("inner", "inner", **rows)]})
    await until(lambda: len(api.requests) == 2)
    await run.cancel()
    record = await project.wait(run.id)
    assert (record.status, record.cost_usd, record.steps["inner"].cost_usd) == ("cancelled", 0.01, 0.01)


async def test_a_model_with_no_known_price_is_not_free(project, claude):
    claude(by_turn("Hi."), models=["house-model"])
    steps = [agent(connections=[]), agent(id="other", connections=[], model="house-model")]

    record = await project.run({"steps": steps})

    assert [record.cost_usd, *(step.cost_usd for step in record.steps.values())] == [None, 0.00007, None]
    assert "No price is known for house-model" in record.steps["other"].notes[0]


@pytest.mark.parametrize(
    ("limit", "last", "notes"),
    [
        (2, "Hi.", ["Going by 2 rows, all 100 would cost about $1.01, which is more than its `max_cost` of $1.00."]),
        (5, "{{ steps.ask.rows }}", ["Going by 5 rows, all 100 would cost at least $0.81."]),
        (100, "Hi.", []),
    ],
)
async def test_a_run_over_the_first_rows_says_what_all_would_cost(project, claude, limit, last, notes):
    claude(by_turn(reply("Hi.", usage=CENT)))
    rows = agent(connections=[], for_each="{{ steps.clean.rows }}", where="row.id | int < 4", max_tokens=500)
    steps = [value("clean", a=1) | {"for_each": "{{ rows }}"}, rows, agent(id="last", connections=[], prompt=last)]
    project.write({"max_cost": 1, "steps": steps})
    record = await project.wait((await project.runs.start("flow", rows=ids(100), limit=limit)).id)
    assert (record.status, record.notes) == ("completed", notes)


@pytest.mark.parametrize(("outer", "inner"), [({"for_each": "{{ rows }}"}, {}), ({}, {"for_each": "{{ rows }}"})])
async def test_the_estimate_sees_prompts_among_steps_in_place(project, claude, outer, inner):
    claude(by_turn(reply("Hi.", usage=CENT)))
    project.write({"steps": [{"id": "loop", "type": "flow", "steps": [agent(connections=[], **inner)], **outer}]})
    record = await project.wait((await project.runs.start("flow", rows=ids(50), limit=2)).id)
    assert (record.error, record.notes) == (None, ["Going by 2 rows, all 50 would cost about $0.50."])


def test_a_record_from_before_there_were_prices_is_not_free():
    assert Record.model_validate({"id": "r", "flow": "f", "usage": {"input_tokens": 1}}).cost_usd is None
