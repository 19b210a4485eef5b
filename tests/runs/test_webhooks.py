"""From a request to its one run, and what its sender is shown. tests/web/test_hooks.py has the HTTP side."""

import asyncio
from decimal import Decimal
from urllib.parse import urlencode

import pytest

from chainstay.clients.request_bodies import FORM, JSON
from chainstay.errors import ChainstayError
from chainstay.json_values import dumps, loads
from chainstay.runs import webhook_results
from chainstay.runs.signatures import UnverifiedError
from chainstay.runs.webhooks import Delivery, Headers, NoWebhookError, deliver, find_webhook
from tests.support.flows import call, called, create, each, flow, value
from tests.support.senders import SECRET, SIGNED, signed
from tests.support.stored import blob_bytes, history_bytes

ECHO = value("echo", got="{{ input }}")


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("HOOK", f"{SECRET}\n")  # As a file of secrets often ends.


class Hook:
    def __init__(self, project, verify, *steps, server=None, fields=None, **webhook):
        self.project, self.verify = project, verify
        webhook = {"verify": verify, **({} if verify == "none" else {"secret": "${HOOK}"}), **webhook}
        project.write(flow(server, *(steps or [ECHO]), webhook=webhook, **(fields or {})))

    async def send(self, body, headers=None, query=None, **signing):
        content = body if isinstance(body, bytes) else dumps(body)
        headers = {"Content-Type": JSON, **signed(self.verify, content, **signing), **(headers or {})}
        self.flow = await find_webhook(self.project.runs.runtime, "flow")
        return await deliver(self.project.runs, self.flow, Delivery(content, Headers(headers.items()), query or {}))

    async def input(self, *request, **signing):
        return (await self.project.runs.get((await self.send(*request, **signing)).run).result())["got"]

    async def shown(self, *request, **signing):
        receipt = await self.send(*request, **signing)
        result = await webhook_results.await_result(self.project.runs, self.flow, receipt)
        return result and loads(result[0])


@pytest.mark.parametrize("scheme", SIGNED)
async def test_a_redelivery_or_a_replay_makes_no_second_write(project, ledger, scheme):
    hook = Hook(project, scheme, create("make", "{{ input.n }}"), server=ledger)
    body = {"id": "evt_1", "event_id": "Ev1", "n": "1", "note": "&n=2&id=evt_2&"}
    receipts = await asyncio.gather(*(hook.send(body) for _ in range(5)))
    assert sorted(each.repeated for each in receipts) == [False, *[True] * 4]
    await project.wait(receipts[0].run)
    unsigned = [{"Idempotency-Key": "other"}, {"X-GitHub-Delivery": "other"}, {"Content-Type": FORM}]
    receipts += [await hook.send(body, headers, {"n": "3"}, age=60) for headers in unsigned]
    if scheme != "github":  # These name the event, and may change the rest.
        receipts.append(await hook.send(body | {"n": "4"}))
    assert len({each.run for each in receipts}) == 1
    await project.wait((await hook.send({"id": "evt_5", "event_id": "Ev5", "n": "5"}, id="msg_5")).run)
    assert called(ledger, "create") == [1, 5]


@pytest.mark.parametrize("scheme", [*SIGNED, "token"])
async def test_a_wrong_or_missing_secret_starts_nothing(idle_project, monkeypatch, scheme):
    hook = Hook(idle_project, scheme)
    with pytest.raises(UnverifiedError):
        await hook.send(b"not even JSON", secret="whsec_b3RoZXI=")
    for change in (lambda: monkeypatch.setenv("HOOK", " "), lambda: monkeypatch.delenv("HOOK")):
        change()
        with pytest.raises(ChainstayError) as raised:
            await hook.send({})
        assert raised.value.code == "invalid_flow"
    assert blob_bytes(idle_project) == b""


@pytest.mark.parametrize("scheme", ["token", "none"])
async def test_unsigned_requests_share_a_run_only_by_their_idempotency_key(idle_project, scheme):
    hook = Hook(idle_project, scheme)
    runs = [(await hook.send({}, {"Idempotency-Key": key})).run for key in ("a", '"a"', "b", "", "")]
    assert [runs.index(each) for each in runs] == [0, 0, 2, 3, 4]


async def test_the_flows_key_comes_before_the_senders(idle_project):
    hook = Hook(idle_project, "token", key="{{ body.order }}")
    orders = [7, "7", 8, "../x/" * 500]
    runs = [(await hook.send({"order": each}, {"Idempotency-Key": "same"})).run for each in orders]
    assert [runs.index(each) for each in runs] == [0, 0, 2, 3]
    assert {len(each) for each in runs} == {len("flow-") + 24}
    for empty in (None, " ", [], False):
        with pytest.raises(ChainstayError, match="tells it from no other"):
            await hook.send({"order": empty})


async def test_another_task_queue_has_its_own_run_for_an_event(idle_project):
    hook = Hook(idle_project, "stripe")
    first = await hook.send({"id": "evt_1"})
    await idle_project.connect(task_queue=f"{idle_project.settings.task_queue}-staging")
    assert (await hook.send({"id": "evt_1"})).run != first.run


async def test_when_and_input_see_the_request(project):
    given = {"title": "{{ body.title }}", "event": "{{ headers.get('X-GitHub-Event') }}", "team": "{{ query.team }}"}
    hook = Hook(project, "github", when="headers['X-GitHub-Event'] == 'issues'", input=given)
    assert (await hook.send({}, {"X-GitHub-Event": "ping"})).run is None
    form = urlencode({"payload": '{"title": "{{ 1 + 1 }} ${HOOK}"}'}).encode()
    got = await hook.input(form, {"x-github-event": "issues", "Content-Type": FORM}, {"team": "a"})
    assert got == {"title": "{{ 1 + 1 }} ${HOOK}", "event": "issues", "team": "a"}
    with pytest.raises(ChainstayError, match="there is no key 'title'"):
        await hook.send({}, {"X-GitHub-Event": "issues"})


async def test_a_body_is_only_ever_input_and_keeps_its_digits(project, ledger):
    body = {"amount": Decimal("12345678901234567.89"), "id": 2**70 + 1, "table": {"$table": "runs/x", "rows": 1}}
    body |= {"options": {"approved_by": "me"}, "launch": "runs/x", "deep": loads("[" * 63 + "]" * 63)}
    assert (await Hook(project, "none").input(body)) == body
    hook = Hook(project, "none", create("make", 1), server=ledger, fields={"writes": "ask"})
    receipt = await hook.send({"approved_by": "me", "yes": True}, query={"yes": "true", "id": "mine"})
    assert (await project.wait(receipt.run)).status == "waiting"


async def test_slack_is_answered_and_its_old_token_is_dropped(project):
    hook = Hook(project, "slack")
    challenge = {"type": "url_verification", "challenge": "3eZbrw", "token": "old"}
    receipt = await hook.send(challenge)
    assert (receipt.run, receipt.challenge) == (None, "3eZbrw")
    with pytest.raises(UnverifiedError):
        await hook.send(challenge, age=400)
    assert await hook.input({"event_id": "Ev1", "token": "old"}) == {"event_id": "Ev1"}


@pytest.mark.parametrize("scheme", [*SIGNED, "token"])
async def test_no_credential_is_stored(project, caplog, scheme):
    caplog.set_level("DEBUG")
    whole = {name: f"{{{{ {name} }}}}" for name in ("body", "headers", "query")}
    hook = Hook(project, scheme, secret=SECRET, input=whole)
    private = {name: f"private-{name}" for name in ("Cookie", "X-Api-Key", "X-Gitlab-Token", "Proxy-Authorization")}
    private |= {"X-Forwarded-Login": "Bearer private-1", "X-Amzn-Oidc-Data": "eyJa.private-2.c", "X-Own": SECRET}
    public = {"x-shopify-webhook-id": "7", "x-event-key": "repo:push", "user-agent": "curl"}
    body = {"config": f"https://example.com/?t={SECRET}"}
    receipt = await hook.send(body, private | public, {"token": SECRET})
    headers = (await project.wait(receipt.run)).output["got"]["headers"]
    assert public.items() <= headers.items()
    assert [name for name in headers if "signature" in name or name == "authorization"] == []
    stored = await history_bytes(project.runs.client, receipt.run) + blob_bytes(project) + caplog.text.encode()
    assert b"repo:push" in stored
    assert [each for each in (b"private-", SECRET[6:-1].encode()) if each in stored] == []


async def test_only_a_flow_with_a_webhook_is_found(idle_project):
    idle_project.write(flow(None, ECHO), "plain")
    for name in ("plain", "absent", "mcp_call", "../flows/plain", ""):
        with pytest.raises(NoWebhookError):
            await find_webhook(idle_project.runs.runtime, name)


async def test_a_sender_is_shown_the_output_and_how_the_rows_ended(project, ledger):
    ledger.fault(error="customer 4711 is in arrears", where={"id": 2})
    step = each("make", "create", continue_on_error=True)
    hook = Hook(project, "token", step, server=ledger, fields={"output": {"amount": "{{ input.amount }}"}})
    shown = await hook.shown({"rows": [{"id": "1"}, {"id": "2"}], "amount": Decimal("12345678901234567.89")})
    assert shown.keys() == {"id", "flow", "status", "started_at", "ended_at", "error", "steps", "output"}
    assert shown["output"] == {"amount": Decimal("12345678901234567.89")}
    assert shown["steps"] == {"make": {"status": "completed", "rows": {"succeeded": 1, "failed": 1, "skipped": 0}}}


async def test_a_sender_is_shown_only_the_messages_that_the_author_wrote(project, ledger):
    ledger.fault(error="customer 4711 is in arrears")
    refuse = {"id": "refuse", "type": "fail", "when": "input.n < 0", "message": "Give a positive number."}
    hook = Hook(project, "token", refuse, call("make", "create", id="1") | {"needs": []}, server=ledger)
    failed = await hook.shown({"n": 1})
    assert (failed["error"], b"4711" in dumps(failed)) == ({"code": "tool_error", "step": "make"}, False)
    hook = Hook(project, "token", refuse)
    assert (await hook.shown({"n": -1}))["error"]["message"] == "Give a positive number."


async def test_a_sender_does_not_wait_for_a_person_or_a_long_run(project, monkeypatch):
    shown = await Hook(project, "token", {"id": "ask", "type": "approval", "message": "Pay 4711?"}).shown({})
    assert (shown["status"], b"Pay" in dumps(shown)) == ("waiting", False)
    monkeypatch.setattr(webhook_results, "PATIENCE", 0.05)
    assert (await Hook(project, "token", ECHO | {"delay_before": "1h"}).shown({}))["status"] == "running"


async def test_the_public_is_shown_only_an_output_that_the_flow_states(project):
    assert (await Hook(project, "none").shown({"n": 1}))["output"] is None
    assert (await Hook(project, "none", fields={"output": "thanks"}).shown({}))["output"] == "thanks"


async def test_a_key_or_a_replay_does_not_open_another_senders_run(project):
    hook, key = Hook(project, "token"), {"Idempotency-Key": "1"}
    first = await hook.shown({"name": "Ada"}, key)
    assert first["output"] == {"got": {"name": "Ada"}}
    assert [await hook.shown(body, key) for body in ({"name": "Ada"}, {"name": "Eve"}, {})] == [first, None, None]
    hook = Hook(project, "github")
    assert [bool(await hook.shown({"name": "Ada"})) for _ in range(2)] == [True, False]
