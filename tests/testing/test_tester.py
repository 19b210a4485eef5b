"""The helper with which users test their flows."""

import json

import pytest

from chainstay import NoAnswerError, NotRunError
from chainstay.testing import FlowTester
from chainstay.testing.fakes import FakeCall
from tests.support.flows import call, each, ids, loop


@pytest.fixture
def write(tmp_path):
    def write(*steps, name="flow", **connection):
        acme = {"url": "http://127.0.0.1:9/mcp", **connection}
        (tmp_path / f"{name}.json").write_text(json.dumps({"connections": {"acme": acme}, "steps": steps}))

    return write


@pytest.fixture
async def flows(tmp_path):
    async with FlowTester(tmp_path, connections=tmp_path / "connections.yaml") as flows:
        yield flows


async def test_timers_pass_at_once_but_a_deadline_only_when_asked(flows, write):
    poll = call("poll", "get") | {"repeat": {"until": "result.done", "every": "1h"}}
    write(poll, {"id": "check", "type": "approval", "message": "Go?", "deadline": "2d"}, name="inner")
    write({"id": "sub", "type": "flow", "flow": "inner", "delay_before": "3w"})
    flows.tool("acme", "get", lambda: {"done": len(flows.calls) == 4}, read_only=True)
    run = await flows.run("flow")
    assert (run.status, len(flows.calls)) == ("waiting", 4)
    assert (await flows.skip(run, "1d")).status == "waiting"
    assert (await flows.skip(run, "25h")).error.code == "denied"


async def test_fakes_sit_behind_conversion_guardrails_and_the_rules_for_sending_again(flows, write):
    def create(id: int):
        if id == 0 and len(flows.calls) == 1:
            raise NotRunError("connection", "Later.", retry_after=3600)
        if id == 1:
            raise NoAnswerError("timeout", "No answer.")
        return {"half": 1 / (id - 2)}

    rule = {"when": "arguments.id == 3", "action": "deny"}
    write(each("save", "create", continue_on_error=True, concurrency=1), guardrails=[rule], session="run")
    flows.tool("acme", "create", create)
    run = await flows.run("flow", rows=ids(4))
    assert (run.status, flows.calls) == ("waiting", [])
    rows = (await flows.decide(run, "approve")).output["rows"]
    assert [row.get("_error_code") for row in rows] == [None, "outcome_unknown", "tool_error", "denied"]
    assert [each.arguments["id"] for each in flows.calls] == [0, 1, 2, 0]


async def test_nothing_that_is_not_faked_is_reached(flows, write):
    post = {
        "id": "post",
        "type": "http",
        "method": "POST",
        "url": "http://127.0.0.1:9/",
        "body": "{{ steps.say.text }}",
    }
    write({"id": "say", "type": "agent", "prompt": "Greet {{ input.who }}."}, post, call("last", "get"))
    for step, output in (("say", lambda prompt: {"text": prompt.upper()}), ("post", {"body": "ok"}), ("last", {})):
        error = (await flows.run("flow", {"who": "Ada"})).error
        assert (error.code, error.step) == ("blocked", step)
        flows.step(step, output)
    assert flows.calls[-1] == FakeCall("http", "post", {"url": "http://127.0.0.1:9/", "body": "GREET ADA."})


async def test_events_state_and_alerts_need_no_real_time(flows, write, tmp_path):
    wait = {"id": "paid", "type": "wait_for", "event": "paid", "deadline": "6w"}
    write(call("ask", "charge", back="{{ run.callback_url }}"), wait, name="inner", writes="allow")
    write(call("post", "tell", code="{{ input.error.code }}"), name="alert", writes="allow")
    outer = {"steps": [{"id": "sub", "type": "flow", "flow": "inner"}], "on_failure": "alert"}
    (tmp_path / "flow.json").write_text(
        json.dumps(outer | {"remember": {"sum": "{{ state.sum + steps.sub.result.result }}"}})
    )
    flows.tool("acme", "charge", {})
    flows.tool("acme", "tell", {})
    assert await flows.state("flow", sum=10) == {"sum": 10}

    run = await flows.skip(await flows.run("flow"), "5w")
    assert run.status == "running"
    assert (await flows.send(run, "paid", 5, url=flows.calls[-1].arguments["back"])).status == "completed"
    assert (await flows.send(await flows.run("flow"), "paid", 1)).status == "completed"
    assert (await flows.skip(await flows.run("flow"), "43d")).error.code == "timeout"
    assert (await flows.state("flow"), flows.calls[-1].arguments) == ({"sum": 16}, {"code": "timeout"})


async def test_a_step_that_goes_through_message_batches_is_faked_row_by_row(flows, write):
    write({"id": "ask", "type": "agent", "via": "batch", "for_each": [1, 2], "prompt": "N{{ row }}", "into": "said"})
    flows.step("ask", lambda prompt: {"text": prompt.lower()})
    run = await flows.run("flow")
    assert ([row["said"] for row in run.output["rows"]], run.cost_usd) == (["n1", "n2"], 0)


async def test_a_loops_timers_pass_at_once_and_its_steps_are_faked(flows, write):
    poll = call("poll", "get") | {"repeat": {"until": "result.done", "every": "1h"}}
    say = {"id": "say", "type": "agent", "prompt": "Greet {{ row.id }}."}
    nap = {"id": "nap", "type": "wait", "duration": "2d"}
    write(loop(nap, poll, say, timeout="3d", delay_before="1w"), say | {"id": "all", "for_each": "{{ rows }}"})
    flows.tool("acme", "get", lambda: {"done": len(flows.calls) > 3}, read_only=True)
    flows.step("say", {"text": "Hi"})
    flows.step("all", {"text": "Hello"})
    run = await flows.run("flow", rows=ids(2))
    assert (run.error, [row["all"] for row in run.output["rows"]]) == (None, ["Hello"] * 2)
    write(loop(nap, timeout="1d"))
    assert (await flows.run("flow", rows=ids(2))).error.code == "timeout"
