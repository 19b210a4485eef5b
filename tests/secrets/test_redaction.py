"""Redaction hides credentials, and never alters data."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainstay.clients.mcp.endpoint import Endpoint, OAuthSettings
from chainstay.clients.mcp.oauth import login
from chainstay.secrets.redaction import Redactor, is_weak
from tests.support.flows import call, each, flow, sub_flow, value
from tests.support.oauth_server import OAuthServer, visit
from tests.support.stored import blob_bytes

STRONG = "k7Qp2-xV9mLz41Rt"
DATA = {"title": "Upgrade postgres to 17", "email": "ada@example.com", "order": 123456, "db": "postgres"}
PASSWORDS = {"X-Password": "postgres", "X-Secret": "example", "X-Key": "123456"}
OWN = {"headers": {"X-Key": STRONG}}


@pytest.mark.parametrize("secret", ["postgres", "123456", "Summer2027!", "hunter22", "change_me", "administrator"])
def test_what_could_be_ordinary_data_is_weak(secret):
    assert is_weak(secret)


@pytest.mark.parametrize(
    "secret", [STRONG, "xKqPzRtwBn", "9f86d081884c", "correct-horse-battery", "1" * 24, "aB3$x9!q"]
)
def test_what_could_not_is_strong(secret):
    assert not is_weak(secret)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text("ab1", min_size=6, max_size=9), max_size=5), st.text("ab1", max_size=12))
def test_the_start_of_any_credential_is_held_back(secrets, text):
    redactor = Redactor()
    for secret in secrets:
        redactor.keep(secret)
    starts = [n for secret in secrets for n in range(1, len(secret)) if text.endswith(secret[:n])]
    assert redactor.unfinished(text) == max(starts, default=0)


@pytest.mark.parametrize("whose", ["its own", "another flow's"])
async def test_weak_passwords_leave_rows_results_and_once_keys_alone(project, ledger, whose):
    first = call("a", "inspect", q="{{ row.data }}") | {"for_each": "{{ input.list }}", "into": "got"}
    second = call("b", "create", id=1, note="{{ row.got.q.title }}") | {"for_each": "{{ steps.a.rows }}"}
    steps = [first, second | {"once": "{{ row.data.email }}"}]
    project.write(flow(ledger, value("a", x=1), connection={"headers": PASSWORDS}), "other")
    own = {"headers": PASSWORDS} if whose == "its own" else {}
    record = await project.run(flow(ledger, *steps, connection=own), {"list": [{"data": DATA}]})
    assert record.output["rows"][0]["got"]["q"] == ledger.calls("inspect")[0]["arguments"]["q"] == DATA
    assert ledger.calls("create")[0]["arguments"]["note"] == DATA["title"]
    assert b'"key":"ada@example.com"' in blob_bytes(project)


async def test_another_files_credentials_touch_neither_results_nor_errors(project, ledger):
    project.connections({"unused": ledger.connection(headers={"X-Key": STRONG, **PASSWORDS})})
    ledger.fault(error="postgres is down", tool="get")
    steps = [call("a", "echo", text="{{ input }}"), each("b", "get", "[{'id': 1}]", continue_on_error=True)]
    record = await project.run(flow(ledger, *steps, output="{{ steps.b.rows }}"), STRONG)
    assert "postgres is down" in record.output[0]["_error"]
    assert "[redacted]" not in blob_bytes(project).decode(errors="replace")


async def test_a_weak_password_is_hidden_in_errors_logs_urls_and_the_audit(project, ledger):
    ledger.fault(error="bad password postgres", tool="get")
    urls = "postgres://postgres:postgres@db/postgres?password=postgres&user=postgres"
    steps = [
        call("a", "inspect", q={"url": "{{ input }}", "password": "postgres"}),
        {"id": "say", "type": "log", "message": "with postgres"},
        call("b", "get", id=1) | {"continue_on_error": True},
    ]
    record = await project.run(flow(ledger, *steps, output="{{ steps }}"), urls)
    hidden = "postgres://postgres:[redacted]@db/postgres?password=[redacted]&user=postgres"
    assert record.output["a"]["result"]["q"]["url"] == hidden
    assert record.output["say"]["message"] == "with [redacted]"
    assert record.output["b"]["error"]["message"].endswith("bad password [redacted]")
    assert "postgres" not in json.dumps([line["arguments"] for line in await project.audit(record.id)])


@pytest.mark.parametrize("by", ["argument", "url", "header", "sub-flow"])
async def test_a_redacted_result_is_not_sent_onward(project, ledger, web, by):
    got = "key {{ steps.a.result.q.k }}"
    project.write(flow(ledger, call("b", "create", id=1, note="{{ input.note }}")), "inner")
    onward = {
        "argument": call("b", "create", id=1, note=got),
        "url": {"id": "b", "type": "http", "url": f"{web.url}/?q={{{{ steps.a.result.q.k }}}}"},
        "header": {"id": "b", "type": "http", "url": web.url, "headers": {"X-Tag": got}},
        "sub-flow": {"id": "b", "type": "flow", "flow": "inner", "input": {"note": got}},
    }[by]
    record = await project.run(
        flow(ledger, call("a", "inspect", q={"k": "{{ input }}"}), onward, connection=OWN), STRONG
    )
    assert (record.error.code, ledger.calls("create"), web.seen) == ("blocked", [], [])
    assert (await project.retry(record.id)).error.code == "blocked"


async def test_a_remembered_redacted_result_is_not_sent_onward(project, ledger):
    steps = [
        call("a", "inspect", q={"k": "{{ input }}"}) | {"once": "k"},
        call("b", "echo", text="{{ steps.a.result.q.k }}"),
    ]
    for _ in range(2):
        assert (await project.run(flow(ledger, *steps, connection=OWN), STRONG)).error.code == "blocked"
    assert [each["tool"] for each in ledger.calls()] == ["inspect"]


async def test_rows_that_hold_a_credential_or_the_mark_are_sent_as_they_are(project, ledger):
    rows = [{"text": STRONG}, {"text": "Dear [redacted]"}]
    step = call("a", "echo", text="{{ row.text }}") | {"for_each": "{{ input.list }}"}
    for row in rows:
        record = await project.run(flow(ledger, step, connection=OWN), {"list": [row]})
        assert record.output["rows"][0]["text"] == row["text"]
    assert [each["arguments"] for each in ledger.calls()] == rows


async def test_a_credential_is_not_made_a_row(project, ledger, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "hunter22")
    record = await project.run(flow(ledger, each("a", "get") | {"for_each": [{"id": "${DB_PASSWORD}"}]}))
    assert record.error.code == "blocked" and b"hunter22" not in blob_bytes(project)


async def test_an_output_has_its_input_whole_and_no_credential_by_name(project, ledger, monkeypatch):
    monkeypatch.setenv("MAIL_TOKEN", STRONG)
    project.write(flow(ledger, value("a", x=1), connection=OWN), "other")
    assert (await project.run(flow(None, value("a", x=1), output="{{ input }}"), STRONG)).output == STRONG
    assert (await project.run(flow(None, value("a", x=1), output="${MAIL_TOKEN}"))).output == "[redacted]"


LEAK = call("a", "inspect", q={"k": "{{ input.key }}", "said": "Dear [redacted]"})
GOT = "steps.a.result.q.k"


@pytest.mark.parametrize(
    "expression", ["X | upper", "X | b64encode", "X[1:5]", "X | replace('red', '')", "X.split('a') | join", "X | list"]
)
@pytest.mark.parametrize("by", ["argument", "url", "set", "row", "sub-flow's input", "sub-flow's output"])
async def test_what_a_template_makes_of_a_redacted_result_is_not_sent_onward(project, ledger, web, by, expression):
    def made(source):
        return f"is {{{{ {expression.replace('X', source)} }}}}"

    def create(note):
        return call("b", "create", id=1, note=note)

    project.write(flow(ledger, create("{{ input }}")), "takes")
    project.write(flow(None, value("v", x=1), output=made("input")), "gives")
    onward = {
        "argument": [create(made(GOT))],
        "url": [{"id": "b", "type": "http", "url": f"{web.url}/?q={made(GOT)[3:]}"}],
        "set": [value("v", x=made(GOT)), create("{{ steps.v.x }}")],
        "row": [create("{{ row }}") | {"for_each": [made(GOT)]}],
        "sub-flow's input": [sub_flow("b", "takes", input=made(GOT))],
        "sub-flow's output": [sub_flow("s", "gives", input=f"{{{{ {GOT} }}}}"), create("{{ steps.s.result }}")],
    }[by]
    record = await project.run(flow(ledger, LEAK, *onward, connection=OWN), {"key": STRONG})
    assert (record.error.code, ledger.calls("create"), web.seen) == ("blocked", [], [])


def script(code, **fields):
    return {"id": "s", "type": "script", "with": {"q": "{{ steps.a.result.q }}"}, "javascript": code} | fields


@pytest.mark.parametrize(
    "code",
    [
        "return 'Bearer ' + q.k",
        "return q.k.toUpperCase()",
        "return q.k.slice(1, 5)",
        "return [...q.k].reverse().join('')",
        "return {[q.k.toUpperCase()]: 1}",
        "if (q.k.length > 10) throw 'long'; return 'ok'",
    ],
)
async def test_a_script_does_not_get_a_redacted_result_past_the_check(project, ledger, code):
    steps = [LEAK, script(code), call("b", "create", id=1, note="{{ steps.s.result | string }}")]
    record = await project.run(flow(ledger, *steps, connection=OWN), {"key": STRONG})
    assert (record.error.code, ledger.calls("create")) == ("blocked", [])


async def test_nor_does_one_over_rows(project, ledger):
    look = call("look", "inspect", q={"k": "{{ input.key }}"}) | {"for_each": "{{ rows }}"}
    loud = {"id": "s", "type": "script", "for_each": "{{ steps.look.rows }}", "into": "loud"}
    write = call("b", "create", id=1, note="{{ row.loud }}") | {"for_each": "{{ steps.s.rows }}"}
    steps = [look, loud | {"javascript": "return row.q.k.toUpperCase()"}, write]
    record = await project.run(flow(ledger, *steps, connection=OWN), {"key": STRONG}, rows=[{"id": 1}])
    assert (record.error.code, record.error.step, ledger.calls("create")) == ("blocked", "b", [])


async def test_what_a_script_makes_beside_a_redacted_result_is_sent_as_it_is(project, ledger):
    code = """'use strict';
    for (let i = 0; i < 1e5; i++);
    return [q.said, Date.now(), new Date().getTime(), new Date(0).getUTCFullYear(), Math.random(), Math.random()].join()
    """
    steps = [LEAK, script(code), call("b", "create", id=1, note="{{ steps.s.result }}")]
    await project.run(flow(ledger, *steps, connection=OWN), {"key": STRONG})
    said, now, same, year, *chances = ledger.calls("create")[0]["arguments"]["note"].split(",")
    assert (said, same, year) == ("Dear [redacted]", now, "1970") and abs(int(now) / 1000 - time.time()) < 120
    assert len({float(each) for each in chances if 0 < float(each) < 1}) == 2


async def test_the_mark_in_ordinary_data_is_sent_beside_a_redacted_result(project, ledger):
    notes = "{{ input.said }}; {{ steps.a.result.q.said | upper }}; {{ row.said }}; [redacted]; {{ row.q | length }}"
    look = call("look", "inspect", q={"k": "{{ input.key }}"}) | {"for_each": "{{ rows }}"}
    write = call("b", "create", id=1, note=notes) | {"for_each": "{{ steps.look.rows }}"}
    given = {"key": STRONG, "said": "[redacted]"}
    record = await project.run(flow(ledger, LEAK, look, write, connection=OWN), given, rows=[{"said": "a [redacted]"}])
    assert record.output["rows"][0]["q"] == {"k": "[redacted]"}
    [sent] = ledger.calls("create")
    assert sent["arguments"]["note"] == "[redacted]; DEAR [REDACTED]; a [redacted]; [redacted]; 1"


async def test_the_mark_in_a_remembered_result_is_still_ordinary_data(project, ledger):
    steps = [LEAK | {"once": "k"}, call("b", "echo", text="{{ steps.a.result.q.said }}")]
    for _ in range(2):
        assert (await project.run(flow(ledger, *steps), {"key": "a"})).output["result"] == "Dear [redacted]"


async def test_a_logins_token_is_known_only_to_the_runs_that_use_its_server(project, ledger):
    with OAuthServer() as server:
        project.connections({"sso": {"url": server.url, "oauth": True}})
        endpoint = Endpoint("sso", "streamable_http", server.url, oauth=OAuthSettings())
        await login(endpoint, project.settings.private_folder(""), visit)
        echo = call("b", "echo", text="{{ input }}")
        [token] = server.access
        own = await project.run(flow(ledger, call("a", "get", id=1) | {"connection": "sso"}, echo), token)
    assert own.output["result"] == "[redacted]"
    assert (await project.run(flow(ledger, echo), token, name="other")).output["result"] == token


@pytest.mark.parametrize("expression", [GOT, f"{GOT} | b64encode"])
async def test_a_redacted_result_is_not_left_in_a_flows_state(project, ledger, expression):
    document = flow(ledger, LEAK, connection=OWN, remember={"cursor": f"{{{{ {expression} }}}}"})
    record = await project.run(document, {"key": STRONG})
    assert record.error.code == "blocked" and "`remember`" in record.error.message
