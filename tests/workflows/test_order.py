"""Order, conditions, catching, repeating and sub-flows."""

import pytest

from tests.support.flows import call, flow, value


async def test_a_chain_passes_typed_values_on(project, ledger):
    chain = flow(
        ledger,
        call("first", "get", id="{{ input.id }}"),
        value("sum", total="{{ steps.first.result.id + input.extra }}"),
        call("last", "create", id="{{ steps.sum.total }}", note="{{ input.note }}"),
        inputs={"id": {"type": "integer"}, "extra": {"type": "integer", "default": 5}, "note": {"type": "string"}},
    )
    record = await project.run(chain, {"id": "10", "note": "{{ 1 }} ${HOME} $x"})
    assert record.output["result"] == {"id": 15, "note": "{{ 1 }} ${HOME} $x"}
    assert {name: (step.status, step.attempts) for name, step in record.steps.items()} == dict.fromkeys(
        ("first", "sum", "last"), ("completed", 1)
    )


async def test_branches_run_side_by_side_and_join(project, ledger):
    branches = [call(name, "slow", seconds=0.5, id=n) | {"needs": []} for n, name in enumerate("ab")]
    join = value("join", ids="{{ [steps.a.result.id, steps.b.result.id] }}") | {"needs": ["a", "b"]}
    record = await project.run(flow(ledger, *branches, join))
    assert record.output == {"ids": [0, 1]}
    assert max(each["in_flight"] for each in ledger.calls()) == 2


async def test_a_skipped_step_is_null_and_the_chain_goes_on(project):
    record = await project.run(flow(None, value("a", x=1) | {"when": "{{ 1 > 2 }}"}, value("b", a="{{ steps.a }}")))
    assert (record.steps["a"].status, record.output) == ("skipped", {"a": None})


async def test_labelled_edges_take_one_branch(project):
    record = await project.run(
        flow(
            None,
            value("pick", size="{{ input.size }}") | {"route": "{{ 'big' if result.size > 5 else 'small' }}"},
            value("big", said="big") | {"after": {"pick": "big"}},
            value("small", said="small") | {"after": {"pick": "small"}},
            value("below_small"),
            value("both", said="{{ (steps.big or steps.small).said }}")
            | {"after": {"big": "success", "small": "success"}},
        ),
        {"size": 9},
    )
    assert record.output == {"said": "big"}
    assert (record.steps["small"].status, record.steps["below_small"].status) == ("skipped", "skipped")


async def test_a_tool_error_stops_the_chain_before_the_write(project, ledger):
    record = await project.run(flow(ledger, call("check", "fail", message="quota"), call("write", "create", id=1)))
    assert (record.status, record.error.code, record.error.step) == ("failed", "tool_error", "check")
    assert "flow.json:" in record.error.message and "quota" in record.error.message
    assert [each["tool"] for each in ledger.calls()] == ["fail"]


async def test_a_failure_cancels_its_siblings(project, ledger):
    slow = call("slow", "slow", seconds=60) | {"needs": []}
    bad = {"id": "bad", "type": "fail", "message": "no", "needs": [], "delay_before": "500ms"}
    record = await project.run(flow(ledger, slow, call("later", "create", id=1), bad))
    assert (record.error.code, record.steps["slow"].status, record.steps["later"].status) == (
        "failed",
        "cancelled",
        "pending",
    )


async def test_continue_on_error_gives_the_error_and_runs_no_catcher(project, ledger):
    bad = call("bad", "fail", message="no") | {"continue_on_error": True}
    record = await project.run(
        flow(ledger, bad, value("catch") | {"catches": ["bad"]}, value("on", e="{{ steps.bad.error.code }}"))
    )
    assert (record.output, record.steps["catch"].status) == ({"e": "tool_error"}, "skipped")


async def test_a_catcher_handles_the_failure_and_downstream_is_skipped(project, ledger):
    catcher = value("catch", code="{{ error.code }}", step="{{ error.step }}") | {"catches": ["bad"]}
    record = await project.run(flow(ledger, call("bad", "fail", message="no"), call("write", "create", id=1), catcher))
    assert (record.status, record.output) == ("completed", {"code": "tool_error", "step": "bad"})
    assert record.steps["write"].status == "skipped"


async def test_a_fallback_stands_in_and_may_have_its_own(project, ledger):
    second = call("second", "fail", message="no") | {"catches": ["first"], "recover": True}
    third = call("third", "get", id=3) | {"catches": ["second"], "recover": True}
    chain = flow(
        ledger, call("first", "fail", message="no"), value("use", id="{{ steps.first.result.id }}"), second, third
    )
    assert (await project.run(chain)).output == {"id": 3}


@pytest.mark.parametrize(("codes", "status"), [([], "failed"), (["outcome_unknown"], "completed")])
async def test_a_fallback_takes_an_unknown_write_only_when_it_names_the_code(project, ledger, codes, status):
    ledger.fault(status=503, tool="create", ran=True)
    fallback = call("other", "put", id=1) | {"catches": ["write"], "recover": True, "codes": codes}
    record = await project.run(flow(ledger, call("write", "create", id=1), fallback))
    assert (record.status, len(ledger.calls("create")), len(ledger.calls("put"))) == (status, 1, len(codes))


async def test_repeat_pages_and_collects(project, ledger):
    repeat = {"until": "{{ not result.next_cursor }}", "collect": "items"}
    record = await project.run(
        flow(ledger, call("all", "list_items", cursor="{{ previous.next_cursor }}") | {"repeat": repeat})
    )
    pages = ledger.calls()
    assert len(pages) > 1 and pages[0]["arguments"] == {}
    assert [row["id"] for row in record.output["rows"]] == sorted({row["id"] for row in record.output["rows"]})
    assert len(record.output["rows"]) > len(record.output["result"]["items"])


async def test_repeat_fails_at_its_max(project, ledger):
    record = await project.run(flow(ledger, call("poll", "get", id=1) | {"repeat": {"until": False, "max": 3}}))
    assert (record.error.code, len(ledger.calls())) == ("timeout", 3)


async def test_a_long_run_continues_as_new_with_its_waits_and_timers(project, monkeypatch):
    monkeypatch.setattr("chainstay.engine.first_state.TUNING.long_history", 40)
    count = value("count", n="{{ (previous.n or 0) + 1 }}") | {"repeat": {"until": "{{ result.n == 60 }}"}}
    ask = {"id": "ask", "type": "approval", "message": "Go?", "needs": []}
    pause = {"id": "pause", "type": "wait", "duration": "1s", "needs": []}
    record = await project.run(flow(None, count, ask, pause, output="{{ steps.count.n }}"))
    assert (await project.decide(record.id, "approve")).output == 60
    history = await project.runs.client.get_workflow_handle(record.id).fetch_history()
    assert history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id


async def test_a_sub_flow_gives_its_output_and_surfaces_its_waits(project, ledger):
    project.write(flow(ledger, call("write", "create", id="{{ input.id }}"), writes="ask"), "child")
    record = await project.run(flow(None, {"id": "sub", "type": "flow", "flow": "child", "input": {"id": 4}}))
    assert (record.status, record.waiting[0].step, ledger.calls()) == ("waiting", "write", [])
    record = await project.decide(record.id, "approve")
    assert record.output["result"]["result"] == {"id": 4}


async def test_a_sub_flow_that_runs_too_long_or_too_deep_fails(project):
    project.write(flow(None, {"id": "nap", "type": "wait", "duration": "1h"}), "child")
    slow = await project.run(flow(None, {"id": "sub", "type": "flow", "flow": "child", "timeout": "300ms"}))
    deep = await project.run(flow(None, {"id": "again", "type": "flow", "flow": "flow"}))
    assert (slow.error.code, deep.error.code) == ("timeout", "too_large")


@pytest.mark.parametrize(
    ("name", "given", "code"),
    [
        ("nope", {}, "invalid_flow"),
        ("flow", {"n": "x"}, "invalid_input"),
        ("flow", [1], "invalid_input"),
        ("flow", {"n": 0}, "template"),
    ],
)
async def test_nothing_hangs(project, name, given, code):
    project.write(flow(None, value("divide", x="{{ 1 / input.n }}"), inputs={"n": {"type": "integer"}}))
    record = await project.run(None, given, name=name)
    assert (record.status, record.error.code) == ("failed", code)
    history = await project.runs.client.get_workflow_handle(record.id).fetch_history()
    failure = history.events[-1].workflow_execution_failed_event_attributes.failure
    assert (failure.application_failure_info.type, failure.stack_trace, failure.HasField("cause")) == (code, "", False)


async def test_a_run_keeps_the_definition_it_started_with(project):
    ask = {"id": "ask", "type": "approval", "message": "Go?"}
    record = await project.run(flow(None, ask, value("say", version=1)))
    project.write(flow(None, value("say", version=2)))
    assert (await project.decide(record.id, "approve")).output == {"version": 1}
    assert (await project.run(None)).output == {"version": 2}
