"""`mcp_message`: its checks, the connector's rules, and when a request is sent again."""

import json
import threading

import pytest

from chainstay.errors import ChainstayError
from chainstay.formats.loading import read_flow
from chainstay.nodes import NODES
from tests.support.claude_script import CUT, EARLY_END, error_event, hold, mcp_use, reply, status, tool_use
from tests.support.flows import called, ids
from tests.support.prompts import PUBLIC, message, stored, turn_of

SERVER = {"url": PUBLIC, "name": "acme"}
WRITE = mcp_use("acme", "create", {"id": 1})


def by_prompt(scripts):
    """Each prompt has its own list of answers."""
    return lambda request: scripts[request["messages"][0]["content"]].pop(0)


async def errors(project, *steps, **fields):
    """Runs steps side by side, and gives the error of each, or None."""
    named = [step | {"id": f"s{n}", "needs": [], "continue_on_error": True} for n, step in enumerate(steps)]
    record = await project.run({"steps": named, **fields}, fields.pop("input", None))
    return [record.steps[step["id"]].error for step in named]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": " "}, "prompt is empty"),
        ({"servers": []}, "no MCP server"),
        ({"servers": '[{"url": "https://a", "authorization_token": "hunter2-token",]'}, "not valid JSON"),
        ({"servers": [SERVER, SERVER]}, "two servers are named"),
        ({"servers": "{{ input.url }} ${TOKEN}"}, "cannot carry"),
    ],
)
def test_a_bad_step_is_refused_when_the_file_is_read(tmp_path, fields, cause):
    (tmp_path / "flow.json").write_text(json.dumps({"steps": [message(**fields)]}))
    with pytest.raises(ChainstayError, match=cause) as refused:
        read_flow(tmp_path / "flow.json", NODES).checked()
    assert "hunter2" not in refused.value.message


async def test_bad_values_are_found_before_any_request(project, claude):
    api = claude([])
    cases = {
        "prompt is empty": {"prompt": "{{ '' }}"},
        "No MCP server": {"servers": "{{ [] }}"},
        "not valid JSON": {"servers": "{{ 'servers' }}"},
        "servers.0.command": {"servers": "{{ [{'url': 'https://a', 'name': 'a', 'command': 'true'}] }}"},
        "not an http(s) URL": {"servers": [{"url": "ftp://a", "name": "a"}]},
        "cannot define a connection": {"connections": "{{ [{'command': 'true'}] }}"},
        "no account 'other'": {"account": "{{ 'other' }}"},
        "custom model name is empty": {"model": "Custom Model"},
        "no API key": {"api_key": ""},
        "`max_tokens` gave": {"max_tokens": "{{ 0 }}"},
    }

    found = await errors(project, *(message(**fields) for fields in cases.values()))

    for cause, error in zip(cases, found, strict=True):
        assert cause in error.message
    assert api.requests == []


async def test_a_request_is_sent_again_only_if_no_write_can_have_run(project, claude, ledger):
    stall = threading.Event()
    scripts = {
        "limited": [status(429, retry_after=0.05), status(529), "Done."],
        "overloaded": [reply("Hm", error_event()), "Done."],
        "read": [reply("Hm", CUT), status(503), "Done."],
        "cut": [reply(WRITE, CUT)],
        "ended": [reply("Hm", EARLY_END)],
        "broken": [status(500)],
        "slow": [reply(hold(stall))],
        "bad": [status(400)],
        "key": [status(401)],
        "spent": [status(429, error_code="enforced_spend_limit_reached")],
        "client": [reply(tool_use("get", {"id": 1}))],
    }
    claude(by_prompt(scripts), routes={PUBLIC: ledger.url})
    vouched = [SERVER | {"tool_configuration": {"allowed_tools": ["get"]}, "read_only": ["get"]}]
    own = {"read": {"servers": vouched}, "slow": {"timeout": 0.5}}
    steps = [message(prompt=name, **own.get(name, {})) for name in scripts if name != "slow"]
    unreachable = message(servers=[{"url": "https://intranet.example", "name": "intranet"}])

    *found, lost = await errors(project, *steps, unreachable)
    (slow,) = await errors(project, message(prompt="slow", **own["slow"]))

    unknown = ["outcome_unknown"] * 3
    expected = [None, None, None, *unknown, "model_error", "auth", "model_error", "model_error"]
    assert [error and error.code for error in found] == expected
    assert (slow.code, "0.5 s" in slow.message) == ("outcome_unknown", True)
    assert "`via: worker`" in lost.message
    assert "`via: worker`" in found[-1].message
    assert called(ledger, "create") == [1]


async def test_a_paused_turn_goes_on_and_never_starts_over(project, claude, ledger):
    paused = reply("Saving. ", WRITE, stop="pause_turn")
    api = claude([paused, status(429), status(400), "Saved."], routes={PUBLIC: ledger.url})

    record = await project.run({"steps": [message(include_raw=True)]})
    assert (record.error.code, record.usage["input_tokens"]) == ("model_error", 10)
    record = await project.retry(record.id)

    assert (record.output["text"], record.output["raw"]["stop_reason"]) == ("Saving. Saved.", "end_turn")
    assert [turn_of(request) for request in api.requests] == [0, 1, 1, 1]
    assert called(ledger, "create") == [1]
    assert record.output["usage"]["input_tokens"] == record.usage["input_tokens"] == 20


async def test_a_truncated_reply_that_wrote_is_not_asked_for_again(project, claude, ledger):
    api = claude([reply(WRITE, "It is sa", stop="max_tokens")], routes={PUBLIC: ledger.url})

    record = await project.retry((await project.run({"steps": [message()]})).id)

    assert (record.error.code, "`max_tokens`" in record.error.message) == ("model_error", True)
    assert (len(api.requests), called(ledger, "create")) == (1, [1])


async def test_a_named_connection_goes_to_anthropic_only_on_request_and_never_past_its_policy(project, claude, ledger):
    api = claude(lambda _: "Done.", routes={PUBLIC: ledger.url})
    public = {"url": PUBLIC, "token": "connection-token", "writes": "allow"}
    refused = {
        "`writes: ask`": public | {"writes": "ask"},
        "`guardrails`": public | {"guardrails": [{"action": "ask"}]},
        "`rate_limit`": public | {"rate_limit": {"per_second": 1}},
        "globs": public | {"tools": ["get*"]},
        "bearer": public | {"headers": {"X-Team": "a"}},
        "only https": ledger.connection(writes="allow"),
    }

    found = await errors(project, *(message(connections=[each], via="connector") for each in refused.values()))
    for cause, error in zip(refused, found, strict=True):
        assert (error.code, cause in error.message) == ("blocked", True)
    assert api.requests == []

    project.connections({"acme": public | {"writes": "ask", "tools": ["get", "create"], "read_only": ["get"]}})
    narrowed = {"connection": "acme", "tools": ["g*"]}
    assert await errors(project, message(connections=[narrowed], via="connector")) == [None]
    assert await errors(project, message(connections=[ledger.connection(token="connection-token")])) == [None]
    hosted, local = api.requests
    assert hosted["mcp_servers"][0]["authorization_token"] == "connection-token"
    assert list(hosted["tools"][0]["configs"]) == ["get"]
    assert "connection-token" not in str(local)


async def test_servers_from_data_read_no_variables_and_approve_no_writes(project, claude, ledger, monkeypatch):
    monkeypatch.setenv("WORKER_TOKEN", "the-workers-own")
    api = claude(["Done.", reply(tool_use("create", {"id": 1}))], routes={PUBLIC: ledger.url})
    flow = {"steps": [message(servers="{{ input.servers }}")]}
    off = {"url": "http://127.0.0.1:9/mcp", "name": "off", "tool_configuration": {"enabled": False}}
    local = {"url": ledger.url, "name": "acme", "tool_configuration": {"allowed_tools": ["create"]}}

    await project.run(flow, {"servers": [SERVER | {"authorization_token": "${WORKER_TOKEN}"}, off]})
    record = await project.run(flow, {"servers": [local, off]})

    assert [server["authorization_token"] for server in api.requests[0]["mcp_servers"]] == ["${WORKER_TOKEN}"]
    assert (record.waiting[0].kind, ledger.calls()) == ("approval", [])


async def test_rows_sum_their_tokens_and_one_request_can_pass_the_budget(project, claude, ledger):
    claude(lambda request: f"Row {request['messages'][0]['content']}", routes={PUBLIC: ledger.url})
    step = message(prompt="{{ row.id }}", for_each="{{ rows }}", model="Claude 3.7 Sonnet")

    table = await project.run({"steps": [step]}, rows=ids(3))
    single = await project.run({"steps": [message(continue_on_error=True)], "max_total_tokens": 14}, name="one")

    assert [row["ask"] for row in table.output["rows"]] == ["Row 0", "Row 1", "Row 2"]
    assert (table.usage["input_tokens"], len(table.steps["ask"].notes)) == (30, 1)
    assert (single.status, single.error.code) == ("failed", "too_large")


async def test_no_key_or_token_is_stored_even_when_claude_says_it_in_pieces(project, claude, ledger):
    key, token = "written key 7c1f", "written token 9d2e"
    api = claude(lambda _: f"They are {key} and {token}.", routes={PUBLIC: ledger.url}, api_key=key)
    project.connections(accounts={"team": {"base_url": api.url}})
    steps = [
        message(id=f"s{n}", servers=f'[{{"url": "{url}", "name": "acme", "authorization_token": "{token}"}}]')
        | {"api_key": key, "account": "team", "include_raw": True}
        for n, url in enumerate([PUBLIC, ledger.url])
    ]

    record = await project.run({"steps": steps})

    assert record.output["text"] == "They are [redacted] and [redacted]."
    everything = await stored(project, record.id)
    assert b"7c1f" not in everything
    assert b"9d2e" not in everything
