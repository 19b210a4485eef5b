"""Other products' requests, as webhooks."""

import pytest

from chainstay.errors import ChainstayError
from chainstay.json_values import dumps
from chainstay.runs.signatures import UnverifiedError
from chainstay.runs.webhooks import Delivery, Headers, NoWebhookError, deliver, find_webhook
from tests.support.foreign import agent_flow, mapped, node, workflow

TOKEN = "made-up-webhook-token"
HOOK = {"id": "hook", "data": {"nodeType": "webhook", "method": "PUT"}}
START = node("start", "textInput", inputFields=[{"key": "size", "defaultValue": "10"}])


async def post(project, name, body, token=TOKEN, query=None):
    headers = Headers({"Authorization": f"Bearer {token}", "X-Team": "red"}.items())
    flow = await find_webhook(project.runs.runtime, name)
    return await project.wait((await deliver(project.runs, flow, Delivery(dumps(body), headers, query or {}))).run)


async def test_heyms_request_has_its_headers_and_query(project, both, monkeypatch):
    monkeypatch.setenv("CHAINSTAY_WEBHOOK_TOKEN", TOKEN)
    seen = mapped("seen", headers="$start.headers", query="$start.query", body="$start.body", top="$start.text")
    body = {"text": "hello", "query": "own", "_request": {"headers": {"x-team": "forged"}}}
    plain = await both(workflow([START, seen], "start seen"))({"query": "own"})
    assert plain.output["seen"] == {"headers": {}, "query": {}, "body": {"size": "10", "query": "own"}, "top": None}
    for name in (plain.flow, f"{plain.flow}-converted"):
        assert (await post(project, name, body, query={"page": "2"})).output["seen"] == {
            "headers": {"x-team": "red"},
            "query": {"page": "2"},
            "body": {"size": "10", **body},
            "top": "hello",
        }


async def test_vibeflows_webhook_gives_the_body_to_its_agent(project, ledger, claude, monkeypatch):
    monkeypatch.setenv("CHAINSTAY_WEBHOOK_TOKEN", TOKEN)
    model = claude(["High at noon."])
    project.write(agent_flow({"url": ledger.url}, HOOK, inputMode="expression", inputValue="On {{topic}}"))
    assert (await post(project, "flow", {"topic": "tides"})).output == {"content": "High at noon."}
    assert "On tides" in str(model.requests[0])
    assert "sets `method`, which has no effect" in str(project.runs.runtime.catalog.named("flow").origin.notes)


@pytest.mark.parametrize("file", [workflow([START]), agent_flow({"url": "http://127.0.0.1:9/mcp"}, HOOK)])
async def test_nobody_gets_in_until_there_is_a_token(idle_project, monkeypatch, file):
    idle_project.write(file)
    with pytest.raises(ChainstayError, match="`secret` is empty"):
        await post(idle_project, "flow", {}, token="")
    monkeypatch.setenv("CHAINSTAY_WEBHOOK_TOKEN", TOKEN)
    with pytest.raises(UnverifiedError):
        await post(idle_project, "flow", {}, token="wrong")


@pytest.mark.parametrize(
    "file",
    [
        workflow([mapped("only", a="1")]),
        workflow([node("start", "textInput", active=False)]),
        agent_flow({"url": "http://127.0.0.1:9/mcp"}, {"id": "begin", "nodeType": "start"}),
    ],
)
async def test_a_file_that_takes_no_request_has_no_webhook(idle_project, file):
    idle_project.write(file)
    with pytest.raises(NoWebhookError):
        await find_webhook(idle_project.runs.runtime, "flow")
