"""An agent for each row, and the tokens that rows use."""

import pytest

from tests.support.claude_script import by_turn, reply, tool_use
from tests.support.flows import called, create, flow, ids, loop
from tests.support.prompts import agent, prompt_of, turn_of

EACH = {"for_each": "{{ rows }}", "prompt": "{{ row.id }}"}
THINK = agent(connections=[], prompt="{{ row.id }}")
ASK = {"id": "check", "type": "approval", "message": "Go on?"}


def uses(*tools):
    """Each row's agent calls these in turn with the row's id, and then answers."""

    def script(request):
        turn, number = turn_of(request), int(prompt_of(request))
        return reply(tool_use(tools[turn], {"id": number})) if turn < len(tools) else "Done."

    return script


@pytest.mark.parametrize("keyed", [{}, {"once": "{{ row.id }}"}])
async def test_agents_share_an_approval_and_pay_for_each_turn_once(project, ledger, claude, keyed):
    api = claude(uses("get", "create"))
    record = await project.run(flow(ledger, agent(**EACH, **keyed), writes="ask"), rows=ids(3))
    assert ([wait.rows for wait in record.waiting], called(ledger, "create")) == ([[(1, 3)]], [])
    record = await project.decide(record.id, "approve")
    assert (record.output["succeeded"], called(ledger, "create"), len(api.requests)) == (3, [0, 1, 2], 9)
    assert (record.usage["input_tokens"], record.usage["output_tokens"]) == (90, 45)


async def test_a_flow_as_a_tool_waits_and_writes_once(project, ledger, claude):
    api = claude(uses("save"))
    project.write(flow(ledger, create("a", "{{ input.id }}"), ASK, inputs={"id": {"type": "integer"}}), "inner")
    step = agent(**EACH, connections=[], tools=[{"id": "save", "type": "flow", "flow": "inner"}])
    record = await project.decide((await project.run(flow(ledger, step), rows=ids(3))).id, "approve")
    assert (record.output["succeeded"], called(ledger, "create"), len(api.requests)) == (3, [0, 1, 2], 6)


@pytest.mark.parametrize("think", [THINK, THINK | {"for_each": "{{ [row] }}"}], ids=["call", "table"])
async def test_rows_that_wait_count_towards_the_budget(project, claude, think):
    api = claude(lambda _: "Done.")
    record = await project.run({"steps": [loop(think, ASK, concurrency=1)], "max_total_tokens": 40}, rows=ids(20))
    assert (record.error and record.error.code, len(api.requests)) == ("too_large", 3)


async def test_agents_at_work_share_the_budget(project, ledger, claude):
    api = claude(lambda _: reply(tool_use("get", {"id": 1})))
    record = await project.run(flow(ledger, agent(**EACH, continue_on_error=True), max_total_tokens=90), rows=ids(8))
    assert record.error.code == "too_large"
    assert len(api.requests) <= 6 + 8
    assert record.usage["input_tokens"] == 10 * len(api.requests)


async def test_the_tokens_of_rows_that_wait_count_when_another_stops_the_step(project, claude):
    claude(lambda _: "Done.")
    record = await project.run({"steps": [loop(THINK, ASK, concurrency=1)]}, rows=ids(5))
    record = await project.decide(record.id, "deny")
    assert (record.status, record.usage["input_tokens"]) == ("failed", 50)


async def test_max_cost_stops_a_loop_and_a_higher_cap_goes_on(project, ledger, claude):
    api = claude(by_turn(reply(tool_use("get", {"id": 1}), usage={"output_tokens": 1000}), "Done."))
    step = loop(agent(prompt="{{ row.id }}", max_tokens=1000), create("save", "{{ row.id }}"), continue_on_error=True)
    record = await project.run(flow(ledger, step, max_cost=0.1), rows=ids(30))
    assert (record.status, 0 < record.cost_usd <= 0.1) == ("failed", True)
    project.write(flow(ledger, step, max_cost=100))
    record = await project.retry(record.id, reload=True)
    assert (record.output["succeeded"], len(api.requests), called(ledger, "create")) == (30, 60, [*range(30)])
    assert record.usage["input_tokens"] == 600


async def test_the_tokens_of_rows_that_wait_show_at_once_and_outlast_a_cancel(project, claude):
    claude(lambda _: "Done.")
    record = await project.run({"steps": [loop(THINK, ASK)], "max_total_tokens": 80}, rows=ids(5))
    assert record.usage["input_tokens"] == 50
    record = await project.decide(record.id, "approve", only=[(1, 2)])
    assert (record.status, record.usage["input_tokens"]) == ("waiting", 50)
    await project.runs.get(record.id).cancel()
    assert (await project.wait(record.id, for_people=True)).usage["input_tokens"] == 50
