"""An agent keeps within the API's limits, and gets past a refusal that it could not foresee."""

import pytest

from tests.support.claude_script import by_turn, reply, status, tool_use
from tests.support.flows import flow
from tests.support.prompts import agent, message, results

LONG = {"id": "long", "javascript": "return 'x'.repeat(n)", "inputs": {"n": {"type": "integer"}}}
RISK = {"type": "object", "properties": {"risk": {"enum": ["low", "high"]}}, "required": ["risk"]}


@pytest.mark.parametrize(("fields", "seen"), [({}, 50_000), ({"max_tool_result": "{{ 5 * 20 }}"}, 100)])
async def test_claude_sees_the_start_of_a_long_result_and_the_output_keeps_it_all(project, claude, fields, seen):
    api = claude([reply(tool_use("long", {"n": 6_000_000})), reply(tool_use("long", {"n": 3})), "Done."])
    output = "{{ steps.ask.tool_calls | map(attribute='result') | map('length') | list }}"

    record = await project.run({"steps": [agent(connections=[], tools=[LONG], **fields)], "output": output})

    assert (record.output, api.rejections) == ([6_000_000, 3], [])
    [(failed, said)] = results(api.requests[1])
    assert not failed
    assert said.startswith(f"{'x' * seen} [This result was cut: you see the first {seen:,} of its 6,000,000")


async def test_a_smaller_context_window_than_expected_cuts_the_results_further(project, claude):
    api = claude([reply(tool_use("long", {"n": 40_000})), reply(tool_use("long", {"n": 3})), "Done."], window=5000)

    record = await project.run({"steps": [agent(connections=[], tools=[LONG])], "output": "{{ steps.ask }}"})

    assert (record.output["text"], len(record.output["tool_calls"][0]["result"])) == ("Done.", 40_000)
    assert api.rejections.pop().startswith("prompt is too long")


async def test_a_prompt_that_is_too_long_by_itself_fails_at_once(project, claude):
    api = claude([], window=10)
    record = await project.run({"steps": [agent(connections=[], prompt="word " * 100)]})
    assert ("prompt is too long" in record.error.message, len(api.requests)) == (True, 1)
    assert api.rejections.pop().startswith("prompt is too long")


async def test_a_schema_that_the_api_refuses_goes_in_the_prompt_and_is_still_validated(project, claude, ledger):
    refusal = status(400, "The compiled grammar is too large, which would cause performance issues.")
    api = claude([refusal, reply(tool_use("get", {"id": 1})), '{"risk": "none"}', '{"risk": "low"}'])

    record = await project.run(flow(ledger, agent(output_schema=RISK, effort="low")))

    assert (record.output["data"], api.rejections) == ({"risk": "low"}, [])
    assert api.requests[0]["output_config"].keys() == {"effort", "format"}
    assert all(each["output_config"] == {"effort": "low"} and '"risk"' in each["system"] for each in api.requests[1:])


async def test_a_reply_that_broke_the_schema_is_asked_for_again_and_runs_no_tool(project, claude, ledger):
    claude([reply(tool_use("create", {"id": 1}), stop="schema_enforcement_failed"), '{"risk": "low"}'])
    record = await project.run(flow(ledger, agent(output_schema=RISK)))
    assert (record.output["data"], ledger.calls("create"), record.usage["output_tokens"]) == ({"risk": "low"}, [], 10)


async def test_effort_is_sent_only_when_set_and_an_agent_has_room_to_think(project, claude, ledger):
    api = claude(by_turn("Hi."))
    steps = [agent(connections=[]), message(id="second", connections=["acme"], effort="{{ 'max' }}")]
    assert (await project.run(flow(ledger, *steps))).error is None
    sent = [(each["max_tokens"], each.get("output_config")) for each in api.requests]
    assert sent == [(32_000, None), (4096, {"effort": "max"})]


async def test_an_unknown_effort_is_refused_before_any_request(project, claude):
    api = claude([])
    record = await project.run({"steps": [agent(connections=[], effort="{{ 'hard' }}")]})
    assert ("`effort` gave 'hard', not one of low, medium" in record.error.message, api.requests) == (True, [])
