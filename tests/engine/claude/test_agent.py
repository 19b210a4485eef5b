"""The agent's loop, against a real MCP server."""

import json
from decimal import Decimal

import pytest

from tests.support.claude_script import by_turn, half_tool_use, reply, status, tool_use
from tests.support.flows import call, called, flow, ids
from tests.support.project import until
from tests.support.prompts import agent, results, turn_of
from tests.support.scripted_server import result, scripted
from tests.support.servers import Ledger, is_running


async def test_each_turn_and_call_is_an_activity_and_a_turns_calls_run_side_by_side(project, claude, ledger):
    ledger.fault(hold=True, tool="get")
    calls = [tool_use("get", {"id": 7}), tool_use("get", {"id": 8}), tool_use("blocks", {})]
    api = claude([reply("Looking.", *calls, thinking="Hm."), reply(tool_use("create", {"id": 7})), "Done."])

    handle = await project.start(flow(ledger, agent(system="Be brief.", include_raw=True)))
    await until(lambda: len(ledger.calls("get")) == 2)
    ledger.clear_faults()
    record = await project.wait(handle.id)

    assert (record.output["text"], record.output["raw"]["stop_reason"]) == ("Done.", "end_turn")
    assert [each["name"] for each in record.output["tool_calls"]] == ["get", "get", "blocks", "create"]
    assert [each["arguments"] for each in ledger.calls("create")] == [{"id": 7}]
    assert record.output["usage"] == record.steps["ask"].usage == record.usage
    assert (record.usage["input_tokens"], record.usage["output_tokens"]) == (30, 15)
    second = api.requests[1]
    assert (second["system"], second["cache_control"]) == ("Be brief.", {"type": "ephemeral"})
    assert second["messages"][1]["content"][0]["thinking"] == "Hm."
    assert "images cannot be shown" in results(second)[2][1]  # What `blocks` calls a PNG is two letters.
    history = await project.runs.client.get_workflow_handle(handle.id).fetch_history()
    names = [event.activity_task_scheduled_event_attributes.activity_type.name for event in history.events]
    assert [sum(name.endswith(kind) for name in names) for kind in ("claude_turn", "claude_tool")] == [3, 4]


async def test_failed_and_forbidden_calls_go_back_to_claude_and_what_it_writes_stays_text(project, claude, ledger):
    ledger.fault(add_tool="crm.search/all")
    text = "{{ 1 + 1 }} ${HOME}"
    calls = [
        tool_use("fail", {"message": "not found"}),
        tool_use("create", {"id": 1}),
        tool_use("put", {"id": 1}),
        tool_use("get", {"id": "seven"}),
        tool_use("get", {"id": 13}),
        tool_use("crm_search_all", {"text": text}),
    ]
    api = claude([reply(*calls), "Done."])
    rule = {"tool": "get", "when": "arguments.id == 13", "action": "deny", "reason": "unlucky"}
    connection = {"tools": ["fail", "get", "put", "crm*"], "guardrails": [rule]}
    narrowed = {"connection": "acme", "tools": ["fail", "get", "create", "crm*"]}

    record = await project.run(flow(ledger, agent(connections=[narrowed]), connection=connection))

    assert record.output["text"] == "Done."
    assert [tool["name"] for tool in api.requests[0]["tools"]] == ["crm_search_all", "fail", "get"]
    heard = results(api.requests[1])
    assert [failed for failed, _ in heard] == [True] * 5 + [False]
    for (_, said), cause in zip(heard, ["not found", "no tool", "no tool", "integer", "unlucky", text], strict=True):
        assert cause in said
    made = sorted((each["tool"], each["arguments"]) for each in ledger.calls())
    assert made == [("crm.search/all", {"text": text}), ("fail", {"message": "not found"})]
    assert record.steps["ask"].notes == ["acme offers no tool 'create'."]


async def test_writes_wait_for_approval_and_a_governed_one_even_under_yes(project, claude, ledger):
    def script(request):
        tool = request["messages"][0]["content"]
        return by_turn(reply(tool_use(tool, {"id": 1})), lambda request: results(request)[0][1])(request)

    claude(script)
    asking = await project.run(flow(ledger, agent(prompt="create"), writes="ask"))
    governed = await project.run(flow(ledger, agent(prompt="governed")), name="other", yes=True)

    assert ledger.calls() == []
    assert asking.waiting[0].calls[0]["arguments"] == {"id": 1}
    assert "The governed tool." in governed.waiting[0].message
    assert "not today" in (await project.decide(asking.id, "deny", reason="not today")).output["text"]
    assert (await project.decide(governed.id, "approve")).status == "completed"
    assert [each["tool"] for each in ledger.calls()] == ["governed"]
    audited = [(line["tool"], line["outcome"]) for line in await project.audit(asking.id) if line["kind"] == "call"]
    assert ("create", "denied") in audited


async def test_claude_never_gets_to_repeat_a_write_whose_outcome_is_unknown(project, claude, ledger):
    ledger.fault(status=502, ran=True, tool="create", times=1)
    again = reply(tool_use("create", {"id": 1}))
    api = claude(by_turn(again, again, "Done."))

    record = await project.run(flow(ledger, agent()), yes=True)
    assert (record.error.code, len(api.requests)) == ("outcome_unknown", 1)
    record = await project.retry(record.id)
    assert (record.error.code, len(api.requests)) == ("outcome_unknown", 1)

    record = await project.retry(record.id, unknown="skip")
    assert "could repeat it" in record.waiting[0].message
    assert (await project.decide(record.id, "deny")).output["text"] == "Done."
    assert called(ledger, "create") == [1]


async def test_retry_takes_up_a_failed_turn_and_keeps_a_conversation_that_wrote(project, claude, ledger, monkeypatch):
    api = claude([reply(tool_use("create", {"id": 1})), reply(tool_use("create", {"id": 2})), status(400), "Done."])
    monkeypatch.setenv("WISH", "First.")

    record = await project.run(flow(ledger, agent(prompt="${WISH}")))
    assert (record.error.code, record.error.step) == ("model_error", "ask")
    monkeypatch.setenv("WISH", "Second.")
    record = await project.retry(record.id)

    assert (record.output["text"], called(ledger, "create")) == ("Done.", [1, 2])
    assert [turn_of(request) for request in api.requests] == [0, 1, 2, 2]
    assert record.usage["input_tokens"] == 30
    assert "first prompt" in record.steps["ask"].notes[0]


async def test_a_reply_that_is_no_answer_fails_and_runs_no_tool(project, claude, ledger):
    write = tool_use("create", {"id": 1})
    answers = {
        "token limit": reply(write, half_tool_use("create", {"id": 2, "note": "long"}), stop="max_tokens"),
        "refused": reply("No", stop="refusal"),
        "empty": reply(),
        "stop reason": reply(write, stop="end_turn"),
        "`max_steps` (3)": reply("Still looking.", tool_use("get", {"id": 1})),
    }
    claude(lambda request: answers[request["messages"][0]["content"]])
    step = agent(prompt="{{ row.cause }}", for_each="{{ rows }}", max_steps=3, continue_on_error=True)

    record = await project.run(flow(ledger, step), rows=[{"cause": cause} for cause in answers])

    for row in record.output["rows"]:
        assert (row["_error_code"], row["cause"] in row["_error"]) == ("model_error", True), row
    assert [each["tool"] for each in ledger.calls()] == ["get", "get"]
    assert record.usage["input_tokens"] == 70


async def test_its_own_tools_are_flows_scripts_and_requests(project, claude, ledger):
    save = {"id": "save", "type": "mcp_call", "connection": "acme", "tool": "create", "arguments": "{{ input }}"}
    project.write(flow(ledger, save, description="Saves one.", inputs={"id": {"type": "integer"}}), "save")
    other = claude(["From elsewhere."])
    calls = [
        tool_use("save", {"id": "4"}),
        tool_use("add", {"a": 2}),
        tool_use("add", {}),
        tool_use("post", {"q": "Hi"}),
    ]
    api = claude([reply(*calls), "Done."])
    numbers = {"a": {"type": "number"}, "b": {"type": "number", "default": 40}}
    post = {
        "name": "post",
        "inputs": {"q": {"type": "string"}},
        "method": "POST",
        "url": f"{other.url}/v1/messages",
        "headers": {"authorization": "Bearer ${ANTHROPIC_API_KEY}", "anthropic-version": "2026-10-21"},
        "body": {"model": "claude-opus-5", "max_tokens": 9, "messages": [{"role": "user", "content": "{{ input.q }}"}]},
        "select": "content.1.text",
    }
    tools = ["save", {"id": "add", "inputs": numbers, "javascript": "return a + input.b"}, post]

    record = await project.run(flow(ledger, agent(tools=tools), connection={"tools": ["get"]}))

    assert record.error is None
    offered = {tool["name"]: tool for tool in api.requests[0]["tools"]}
    assert offered.keys() == {"save", "add", "post", "get"}
    assert (offered["save"]["description"], offered["save"]["input_schema"]["required"]) == ("Saves one.", ["id"])
    saved, added, missing, posted = results(api.requests[1])
    assert (saved[0], added, missing[0], posted) == (False, (False, "42"), True, (False, "From elsewhere."))
    assert (called(ledger, "create"), other.requests[0]["messages"][0]["content"]) == ([4], "Hi")
    assert {"save", "add", "POST"} <= {line.get("tool") for line in await project.audit(record.id)}


async def test_a_flow_that_wrote_and_then_failed_is_not_run_again_unasked(project, claude, ledger):
    project.write(flow(ledger, call("write", "create", id=1), call("then", "fail", message="no")), "save")
    claude([reply(tool_use("save", {})), reply(tool_use("save", {}))])

    record = await project.run({"steps": [agent(connections=[], tools=["save"])]}, yes=True)

    assert "could repeat it" in record.waiting[0].message
    assert called(ledger, "create") == [1]


async def test_a_cancelled_agent_is_carried_on_by_retry(project, claude, ledger):
    ledger.fault(hold=True, tool="get")
    api = claude([reply(tool_use("create", {"id": 1}), tool_use("get", {"id": 1})), "Done."])
    handle = await project.start(flow(ledger, agent()))

    async def written():
        return ("create", "succeeded") in [(line["tool"], line["outcome"]) for line in await project.audit(handle.id)]

    await until(lambda: ledger.calls("get"))
    await until(written)
    await handle.cancel()
    assert (await project.wait(handle.id)).status == "cancelled"
    ledger.clear_faults()

    assert (await project.retry(handle.id)).output["text"] == "Done."
    assert [failed for failed, _ in results(api.requests[1])] == [False, False]
    assert (called(ledger, "create"), len(api.requests)) == ([1], 2)


async def test_each_round_of_each_row_is_a_conversation_and_a_dry_run_has_none(project, claude, ledger):
    api = claude(by_turn(reply(tool_use("get", {"id": 1})), lambda request: request["messages"][0]["content"] + "!"))
    rounds = {"until": "result.endswith('!!')"}
    step = agent(prompt="{{ previous or row.id }}", for_each="{{ rows }}", repeat=rounds)

    dry = await project.run(flow(ledger, step), rows=ids(2), dry_run=True)
    assert (dry.error, api.requests) == (None, [])
    record = await project.run(None, rows=ids(2))

    assert [row["ask"] for row in record.output["rows"]] == ["0!!", "1!!"]
    assert record.usage["input_tokens"] == 80


async def test_rows_get_validated_data_and_one_correction(project, claude):
    schema = {"type": "object", "properties": {"score": {"type": "integer", "maximum": 5}}, "required": ["score"]}
    answers = {"0": ['{"score": 3}'], "1": ['{"score": 9}', '{"score": 5}'], "2": ["Five.", '{"score": 9}']}
    api = claude(lambda request: answers[request["messages"][0]["content"]][turn_of(request)])
    step = agent(prompt="{{ row.id }}", connections=[], for_each="{{ rows }}", output_schema=schema)

    record = await project.run({"steps": [step | {"continue_on_error": True}]}, rows=ids(3))

    rows = record.output["rows"]
    assert [row.get("score") for row in rows] == [3, 5, None]
    assert "does not fit `output_schema`" in rows[2]["_error"]
    assert api.requests[0]["output_config"]["format"]["schema"]["additionalProperties"] is False
    assert record.steps["ask"].usage["output_tokens"] == 25


async def test_a_budget_stops_a_loop_and_a_table(project, claude, ledger):
    api = claude(lambda request: "Done." if "tools" not in request else reply(tool_use("get", {"id": 1})))

    looping = await project.run(flow(ledger, agent(continue_on_error=True), max_total_tokens=20))
    assert (looping.error.code, len(api.requests), len(ledger.calls())) == ("too_large", 2, 1)

    step = agent(connections=[], for_each="{{ rows }}", concurrency=1)
    table = await project.run({"steps": [step], "max_total_tokens": 40}, name="table", rows=ids(20))
    assert (table.error.code, len(api.requests)) == ("too_large", 5)


async def test_a_failed_agent_leaves_no_session_of_its_own(project, claude, tmp_path):
    api = claude([reply(tool_use("count", {})), reply(tool_use("count", {})), status(400)])
    with Ledger(tmp_path, "stdio", handshake=True) as server:
        record = await project.run(flow(server, agent(), connection={"session": "run"}))

        assert (record.status, results(api.requests[2])) == ("failed", [(False, '{"count": 2}')])
        await until(lambda: not any(map(is_running, server.pids())), timeout=20)


async def test_a_tool_taken_off_the_allow_list_in_mid_conversation_does_not_run(project, claude, ledger):
    def withdraw(_):
        project.connections({"acme": ledger.connection(tools=["echo"])})
        return reply(tool_use("get", {"id": 1}))

    api = claude([withdraw, "Done."])
    project.connections({"acme": ledger.connection()})

    await project.run({"steps": [agent()]})

    assert "not in the `tools`" in results(api.requests[1])[0][1]
    assert (ledger.calls(), api.requests[0]["tools"]) == ([], api.requests[1]["tools"])


async def test_it_starts_by_type_and_takes_chat_messages(project, claude, ledger):
    api = claude([reply(tool_use("get", {"id": 1})), '```json\n{"any": 1}\n```'])
    project.connections({"acme": ledger.connection()})
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    given = {"prompt": chat, "connections": ["acme"], "max_steps": "2", "output_schema": {"type": "object"}}

    output = await project.runs.client.execute_workflow(
        "agent", given, id=project.settings.task_queue, task_queue=project.settings.task_queue
    )

    assert output["data"] == {"any": 1}
    assert api.requests[0]["messages"] == chat[1:]
    assert api.requests[0]["system"].startswith("Be brief.\n\n")
    assert json.dumps({"type": "object"}, separators=(",", ":")) in api.requests[0]["system"]


@pytest.mark.parametrize("stream", [True, False])
async def test_claudes_long_numbers_keep_their_digits(project, claude, stream):
    amount = {"amount": Decimal("12345678901234567.89")}
    api = claude([reply(tool_use("pay", amount)), "Done."])
    async with scripted() as server:
        schema = {"type": "object", "properties": {"amount": {"type": "number"}}}
        server.pages = {None: result(tools=[{"name": "pay", "inputSchema": schema}])}
        connections = {"acme": {"url": server.url, "writes": "allow"}}
        output = "{{ steps.ask.tool_calls[0].arguments | tojson }}"
        record = await project.run({"connections": connections, "steps": [agent(stream=stream)], "output": output})
    assert server.calls == [amount] == [api.requests[1]["messages"][1]["content"][-1]["input"]]
    assert record.output == '{"amount":12345678901234567.89}'
