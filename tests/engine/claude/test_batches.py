"""`via: batch`: each row's result, its retries, and its tools."""

import json
from collections import Counter

import pytest

from chainstay.clients.claude import message_batches
from chainstay.engine.claude import batch_queue
from chainstay.formats.native import restore_flow
from chainstay.nodes import NODES
from tests.support.claude_script import by_turn, mcp_use, reply, status, tool_use
from tests.support.flows import flow, ids, sub_flow
from tests.support.prompts import PUBLIC, agent, batched, message, prompt_of, results, sizes, turn_of

RISK = {"type": "object", "properties": {"risk": {"type": "integer", "maximum": 5}}, "required": ["risk"]}


def echo(request):
    return f"Said\u2028{prompt_of(request)}"


async def test_each_row_gets_its_own_reply_at_half_the_price(project, claude):
    api = claude(echo)
    rows = [*ids(4), {"id": "1"}]

    record = await project.run({"steps": [batched(into="said", where="row.id != '2'")]}, rows=rows)

    assert [row.get("said") for row in record.output["rows"]] == [
        n and f"Said\u2028{n}" for n in ("0", "1", None, "3", "1")
    ]
    assert (sizes(api), record.usage["input_tokens"]) == ([4], 40)
    assert record.cost_usd == record.steps["ask"].cost_usd == 4 * 0.000035
    [line] = [each for each in await project.audit(record.id) if each["tool"] == "message batch"]
    assert (line["outcome"], line["arguments"]) == ("succeeded", {"requests": 4, "id": api.batches.made[0].id})


@pytest.mark.parametrize(("limit", "value"), [("REQUESTS", 3), ("BYTES", 700)])
async def test_a_table_is_split_to_the_limits_and_its_batches_run_side_by_side(
    project, claude, monkeypatch, limit, value
):
    api = claude(echo)
    monkeypatch.setattr(message_batches, f"MOST_{limit}", value)
    setattr(api.batches, f"most_{limit.lower()}", value)
    record = await project.run({"steps": [batched()]}, rows=ids(8))
    assert (record.output["succeeded"], sizes(api), api.batches.calls[:3]) == (8, [3, 3, 2], ["create"] * 3)


async def test_errored_and_expired_rows_are_retried_by_the_steps_policy(project, claude):
    seen = Counter()
    answers = {
        "1": [status(529), "Late."],
        "2": [status(500)] * 3,
        "3": [status(400, "Bad row.")],
        "4": [reply("Cut", stop="max_tokens")],
    }
    api = claude(lambda request: answers[prompt_of(request)].pop(0) if answers.get(prompt_of(request)) else "Fine.")
    api.batches.expire = lambda body: prompt_of(body) == "5" and not seen.update("5") and seen["5"] < 3

    record = await project.run({"steps": [batched(continue_on_error=True)]}, rows=ids(6))

    assert [row["_success"] for row in record.output["rows"]] == [True, True, False, False, False, True]
    assert (sizes(api), "(tried 3 times)" in record.steps["ask"].rows.first_error) == ([6, 3, 2], True)
    record = await project.retry(record.id)
    assert (record.output["succeeded"], sizes(api)[3:], record.cost_usd) == (6, [3], pytest.approx(api.dollars))


async def test_a_long_back_off_is_waited_out_before_the_next_batch(project, claude, monkeypatch):
    monkeypatch.setattr(batch_queue, "_SHORT_WAIT", 0)
    api = claude([status(529), "Fine."])
    record = await project.run({"steps": [batched(retry={"initial_interval": 2})]}, rows=ids(1))
    first, second = api.batches.made
    assert (record.output["succeeded"], (second.created_at - first.created_at).total_seconds() > 2) == (1, True)


async def test_a_failed_row_stops_the_step_only_after_the_others_have_their_replies(project, claude):
    api = claude([status(400), *["Fine."] * 30])
    failed = await project.run({"steps": [batched()]}, rows=ids(30))
    assert (failed.status, failed.steps["ask"].rows.succeeded, failed.steps["ask"].rows.failed) == ("failed", 29, 1)
    assert ((await project.retry(failed.id)).output["succeeded"], sizes(api)) == (30, [30, 1])


async def test_each_answer_is_held_to_the_schema_and_corrected_once(project, claude):
    risks = {"0": [1], "1": [9, 2], "2": [9, 9]}
    api = claude(lambda request: json.dumps({"risk": risks[prompt_of(request)][turn_of(request)]}))

    record = await project.run({"steps": [batched(output_schema=RISK, continue_on_error=True)]}, rows=ids(3))

    assert ([row.get("risk") for row in record.output["rows"]], sizes(api)) == ([1, 2, None], [3, 2])
    assert "does not fit `output_schema`" in record.steps["ask"].rows.first_error


async def test_a_schema_that_the_api_refuses_goes_in_the_prompt(project, claude):
    api = claude(lambda request: status(400, "Grammar too large.") if "output_config" in request else '{"risk": 1}')
    record = await project.run({"steps": [batched(output_schema=RISK)]}, rows=ids(2))
    assert (record.output["succeeded"], sizes(api)) == (2, [2, 2])


async def test_read_only_tools_are_called_between_batches_once_each_and_through_the_gate(project, claude, ledger):
    def look(request):
        row = prompt_of(request)
        return reply(tool_use("get", {"id": row}), tool_use("twice", {"n": int(row)}), tool_use("create", {"id": row}))

    api = claude(by_turn(look, reply(tool_use("twice", {"n": 4})), "Done."))
    twice = {"id": "twice", "javascript": "return 2 * n", "inputs": {"n": {"type": "integer"}}}
    step = batched(connections=[{"connection": "acme", "tools": ["get"]}], tools=[twice])
    rules = [{"tool": "get", "when": f"arguments.id == '{n}'", "action": act} for n, act in ((1, "deny"), (2, "ask"))]

    record = await project.run(flow(ledger, step, connection={"guardrails": rules}), rows=ids(3))

    assert (record.output["succeeded"], sizes(api), len(ledger.calls("get")), ledger.calls("create")) == (
        3,
        [3] * 3,
        1,
        [],
    )
    told = {prompt_of(each): results(each) for each in api.requests if turn_of(each) == 1}
    assert [[failed for failed, _ in told[row]] for row in "012"] == [[False, False, True], *[[True, False, True]] * 2]
    assert told["2"][1] == (False, "4")
    assert [each["outcome"] for each in await project.audit(record.id) if each["tool"] == "get"].count("succeeded") == 1


async def test_the_connector_may_call_tools_that_are_vouched_for(project, claude, ledger):
    api = claude(lambda _: reply(mcp_use("acme", "get", {"id": "1"}), "Seen."), routes={PUBLIC: ledger.url})
    server = {"url": PUBLIC, "name": "acme", "read_only": ["get"], "tool_configuration": {"allowed_tools": ["get"]}}
    record = await project.run({"steps": [message(servers=[server], via="batch", for_each="{{ rows }}")]}, rows=ids(2))
    assert (record.output["succeeded"], sizes(api), len(ledger.calls("get"))) == (2, [2], 2)


@pytest.mark.parametrize("step", [agent(), message()], ids=["worker", "connector"])
async def test_a_tool_that_may_write_is_refused_before_any_batch(project, claude, ledger, step):
    api = claude([])
    record = await project.run(flow(ledger, step | {"via": "batch", "for_each": "{{ rows }}"}), rows=ids(2), yes=True)
    assert (record.error.code, "must be read-only" in record.error.message, api.batches.calls) == ("blocked", True, [])


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"for_each": None}, "needs `for_each`"),
        ({"repeat": {"until": "true"}}, "with `repeat`"),
        ({"account": "{{ row.team }}"}, "one account"),
        ({"tools": [{"id": "post", "url": "https://a.example", "method": "POST"}]}, "post may write"),
    ],
)
def test_what_a_batch_cannot_do_is_found_when_the_flow_is_read(fields, said):
    with pytest.raises(ValueError, match=said):
        restore_flow({"name": "f", "steps": [batched(**fields)]}, NODES)


async def test_a_dry_run_creates_no_batch(project, claude):
    api = claude([])
    record = await project.run({"steps": [batched()]}, rows=ids(3), dry_run=True)
    assert (record.steps["ask"].preview.withheld, api.batches.calls) == (3, [])


async def test_rows_with_one_once_key_are_asked_for_once_and_a_later_run_asks_only_for_new_ones(project, claude):
    api = claude(echo)
    steps = [batched(once="{{ row.id | int % 3 }}")]
    assert (await project.run({"steps": steps}, rows=[*ids(2), {"id": "3"}, {"id": "4"}])).output["remembered"] == 2
    assert ((await project.run({"steps": steps}, rows=ids(6))).output["succeeded"], sizes(api)) == (6, [2, 1])


async def test_it_runs_among_steps_in_place(project, claude):
    api = claude(echo)
    loop = {"id": "loop", "type": "flow", "for_each": "{{ rows }}", "steps": [batched(for_each=ids(2))]}
    record = await project.run({"steps": [loop]}, rows=ids(2))
    assert (record.error, sizes(api), record.cost_usd) == (None, [2, 2], 0.00014)


async def test_it_runs_in_each_rows_sub_flow_and_under_first_only(project, claude):
    api = claude(echo)
    project.write({"steps": [batched(for_each=ids(2))]}, "inner")
    steps = [sub_flow("inner", "inner", for_each="{{ rows }}"), batched(first_only=True)]
    record = await project.run({"steps": steps}, rows=ids(2))
    assert (record.output["succeeded"], sizes(api), record.cost_usd) == (2, [2, 2, 1], 0.000175)
