"""Questions of a stock Python SDK server, answered after the process that sealed their state has gone."""

import sys
from pathlib import Path

import pytest

from chainstay.clients.mcp.peer import Peer
from chainstay.errors import NotRunError
from tests.support.flows import call, flow
from tests.support.project import until

SERVER = Path(__file__).parents[1] / "support" / "asking_server.py"


class Asking:
    """Each step has a worker of its own, and so a new server process."""

    def __init__(self, project):
        self.project = project
        self.question = project.directory / "question"
        self.question.write_text("Which region?")

    def connect(self, **policy):
        arguments = ["-P", str(SERVER), str(self.project.directory)]
        self.project.connections({"acme": {"command": sys.executable, "args": arguments, "writes": "allow", **policy}})

    async def has(self, status):
        return (await self.project.runs.get(self.id).view()).record.status == status

    async def run(self, tool, given=None, **policy):
        self.connect(**policy)
        async with self.project.worker():
            self.id = (await self.project.run(flow(None, call("a", tool, **(given or {}))))).id

    async def answer(self, text):
        async with self.project.worker():
            if text is None:
                return await self.project.decide(self.id, "deny")
            return await self.project.decide(self.id, "answer", value={"text": text})

    async def retry(self, **options):
        async with self.project.worker():
            return await self.project.retry(self.id, **options)

    def ledger(self):
        path = self.project.directory / "ledger"
        return path.read_text().splitlines() if path.exists() else []


@pytest.fixture
def asking(idle_project):
    return Asking(idle_project)


async def test_each_stored_answer_is_given_to_its_question_and_the_write_is_made_once(asking):
    await asking.run("create_sized")
    assert "Which size in eu?" in (await asking.answer("eu")).waiting[0].message
    assert ((await asking.answer("large")).status, asking.ledger()) == ("completed", ["create eu large"])


async def test_a_question_that_has_changed_is_asked_anew(asking):
    await asking.run("create")
    asking.question.write_text("Which region, at twice the price?")
    assert ("twice the price" in (await asking.answer("eu")).waiting[0].message, asking.ledger()) == (True, [])
    assert ((await asking.answer("us")).status, asking.ledger()) == ("completed", ["create us"])


async def test_a_late_denial_writes_nothing(asking):
    await asking.run("create")
    assert ((await asking.answer(None)).error.code, asking.ledger()) == ("tool_error", [])


@pytest.mark.parametrize("key", ["order:where", "__main__:region"], ids=["own name", "a resolver's name"])
async def test_a_tool_that_may_have_acted_before_it_asked_is_in_doubt_and_keeps_its_answer(asking, key):
    await asking.run("reserve_then_ask", {"key": key})
    assert (await asking.answer("eu")).error.code == "outcome_unknown"
    assert ((await asking.retry()).error.code, asking.ledger()) == ("outcome_unknown", ["reserve"])
    record = await asking.retry(unknown="resend")
    assert (record.output["result"], asking.ledger()) == ({"result": "eu"}, ["reserve"] * 2)


async def test_seeking_proof_does_not_disturb_a_tool_that_only_has_a_resolvers_name(project):
    asking = Asking(project)
    asking.connect()
    asked = await project.run(flow(None, call("a", "reserve_then_ask", key="__main__:region")))
    record = await project.decide(asked.id, "answer", value={"text": "eu"})
    assert (record.output["result"], asking.ledger()) == ({"result": "eu"}, ["reserve"])


@pytest.mark.parametrize(("tool", "ledger"), [("reserve_then_ask", ["reserve"]), ("create", [])])
async def test_a_retry_after_a_cancel_begins_again_only_a_tool_that_was_not_entered(asking, tool, ledger):
    await asking.run(tool)
    async with asking.project.worker():
        await asking.project.runs.get(asking.id).cancel()
        await until(lambda: asking.has("cancelled"))
    record = await asking.retry()
    assert (record.status, asking.ledger()) == ("failed" if ledger else "waiting", ledger)


@pytest.mark.parametrize("failures", [1, 100])
async def test_an_answer_that_the_server_turns_away_does_not_begin_the_call_again(project, monkeypatch, failures):
    asking, left, send = Asking(project), iter(range(failures)), Peer.send

    async def throttled(self, delivery, method, params, *rest):
        if "inputResponses" in params and next(left, None) is not None:
            raise NotRunError("rate_limited", "Not now.")
        return await send(self, delivery, method, params, *rest)

    monkeypatch.setattr(Peer, "send", throttled)
    asking.connect()
    asked = await project.run(flow(None, call("a", "reserve_then_ask")))
    record = await project.decide(asked.id, "answer", value={"text": "eu"})
    if failures > 1:
        assert (await project.retry(asked.id)).error.code == "outcome_unknown"
    assert (record.status, asking.ledger()) == ("failed" if failures > 1 else "completed", ["reserve"])


@pytest.mark.parametrize("policy", ["read_only", "idempotent"])
async def test_a_call_that_is_safe_to_repeat_needs_no_leave(asking, policy):
    await asking.run("reserve_then_ask", **{policy: ["reserve_then_ask"]})
    assert (await asking.answer("eu")).output["result"] == {"result": "eu"}
