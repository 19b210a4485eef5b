"""Questions of a stock Python SDK server, answered after the process that sealed their state has gone."""

import sys
from pathlib import Path

import pytest

from tests.support.flows import call, flow

SERVER = Path(__file__).parents[1] / "support" / "asking_server.py"


class Asking:
    """Each step has a worker of its own, and so a new server process."""

    def __init__(self, project):
        self.project = project
        self.question = project.directory / "question"
        self.question.write_text("Which region?")

    async def run(self, tool, **policy):
        arguments = ["-P", str(SERVER), str(self.project.directory)]
        self.project.connections({"acme": {"command": sys.executable, "args": arguments, "writes": "allow", **policy}})
        async with self.project.worker():
            self.id = (await self.project.run(flow(None, call("a", tool)))).id

    async def answer(self, text):
        async with self.project.worker():
            if text is None:
                return await self.project.decide(self.id, "deny")
            return await self.project.decide(self.id, "answer", value={"text": text})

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


@pytest.mark.parametrize(("text", "code", "reserved"), [("us", None, 2), (None, "outcome_unknown", 1)])
async def test_a_tool_that_may_have_written_before_it_asked_begins_again_only_with_leave(asking, text, code, reserved):
    await asking.run("reserve_then_ask")
    assert ("begin again" in (await asking.answer("eu")).waiting[0].message, asking.ledger()) == (True, ["reserve"])
    record = await asking.answer(text)
    assert (record.error and record.error.code, len(asking.ledger())) == (code, reserved)
    assert code or record.output["result"] == {"result": "us"}


@pytest.mark.parametrize("policy", ["read_only", "idempotent"])
async def test_a_call_that_is_safe_to_repeat_needs_no_leave(asking, policy):
    await asking.run("reserve_then_ask", **{policy: ["reserve_then_ask"]})
    assert (await asking.answer("eu")).output["result"] == {"result": "eu"}
