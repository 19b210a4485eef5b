"""An agent's tool calls pass the same gate."""

import asyncio
import json
import uuid

import pytest

from chainstay.connections.pause import set_pause
from tests.support.claude_script import by_turn, reply, tool_use
from tests.support.claude_server import FakeClaude
from tests.support.flows import called
from tests.support.project import until


@pytest.fixture
def agent(project, ledger):
    """Sets up a Claude that makes these calls in one turn, and gives the flow."""
    turn = []

    def answer(body):
        offered = {tool["name"].rpartition("__")[2]: tool["name"] for tool in body["tools"]}
        uses = [tool_use(offered.get(tool, tool), {"id": number}) for tool, number in turn]
        return by_turn(reply(*uses), "Done.")(body)

    def build(*calls, **policy):
        turn[:] = calls
        account = {"api_key": claude.api_key, "base_url": claude.url}
        project.connections({build.name: ledger.connection(**policy)}, accounts={"main": account})
        return {
            "steps": [{"id": "a", "type": "agent", "prompt": "Go.", "connections": [build.name], "account": "main"}]
        }

    with FakeClaude(answer) as claude:
        build.name = f"acme{uuid.uuid4().hex[:8]}"
        build.results = lambda: claude.requests[-1]["messages"][-1]["content"]
        yield build


async def test_a_write_waits_and_a_denial_goes_back_to_the_model(project, ledger, agent):
    record = await project.run(agent(("get", 1), ("create", 2), ("create", 3)))
    waits = {wait.calls[0]["arguments"]["id"]: wait.id for wait in record.waiting}
    assert ledger.calls("create") == []
    record = await project.decide(record.id, "approve", id=waits[2])
    record = await project.decide(record.id, "deny", reason="one is enough")
    assert (record.status, called(ledger, "get"), called(ledger, "create")) == ("completed", [1], [2])
    assert agent.results()[2]["is_error"] and "one is enough" in json.dumps(agent.results()[2])
    lines = [line for line in await project.audit(record.id) if line.get("tool") == "create"]
    assert sorted((line["outcome"], line["decided_by"]) for line in lines) == [
        ("denied", "tester"),
        ("succeeded", "tester"),
    ]


async def test_the_allow_list_and_guardrails_refuse_its_calls(project, ledger, agent):
    rules = [{"when": "{{ arguments.id == 2 }}", "action": "deny", "reason": "not two"}]
    chain = agent(("put", 1), ("create", "2"), ("create", 3), tools=["create"], guardrails=rules, writes="allow")
    assert (await project.run(chain)).status == "completed"
    assert [(each["tool"], each["arguments"]) for each in ledger.calls()] == [("create", {"id": 3})]
    assert [bool(each.get("is_error")) for each in agent.results()] == [True, True, False]


async def test_a_governed_write_is_previewed_and_asked_about_even_with_yes(project, ledger, agent):
    record = await project.run(agent(("governed", 5), writes="allow", read_only=["*"]), yes=True)
    [wait] = record.waiting
    assert "The governed tool." in wait.message and 'governed {"id":5}' in wait.message
    assert ledger.calls() == []
    assert (await project.decide(record.id, "approve")).status == "completed"
    assert called(ledger, "governed") == [5]


async def test_a_pause_holds_its_writes_and_the_rate_limit_spaces_them(project, ledger, agent):
    chain = agent(("get", 1), ("create", 2), ("create", 3), writes="allow", rate_limit={"per_second": 2})
    await set_pause(project.runs.client, agent.name, "writes")
    run = await project.start(chain)
    await until(ledger.calls)
    await asyncio.sleep(0.8)
    assert ledger.calls("create") == []
    await set_pause(project.runs.client, agent.name, None)
    assert (await project.wait(run.id)).status == "completed"
    first, second = ledger.calls("create")
    assert second["time"] - first["time"] > 0.35
