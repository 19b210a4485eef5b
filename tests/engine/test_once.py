"""`once` keys: whose they are, and sub-flows and agents under them."""

import asyncio
import re
import shlex

import pytest

from tests.support.claude_script import by_turn, reply, status, tool_use
from tests.support.flows import call, called, create, each, flow, ids, sub_flow
from tests.support.servers import Ledger

ADD = each("add", "create", once="{{ row.id }}", continue_on_error=True)


@pytest.fixture
def production(tmp_path):
    with Ledger(tmp_path) as server:
        yield server


async def cli(project, *arguments):
    done = await asyncio.to_thread(project.cli, *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "step", [ADD, sub_flow("add", "inner", for_each="{{ rows }}", input="{{ row }}", once="{{ row.id }}")]
)
async def test_another_address_is_blocked_until_it_is_named_as_a_system(project, ledger, production, step):
    project.write({"steps": [create("write", "{{ input.id }}")]}, "inner")
    project.connections({"acme": ledger.connection(writes="allow")})
    await project.run({"steps": [step]}, rows=ids(3))
    project.connections({"acme": production.connection(writes="allow")})
    error = (await project.run(None, rows=ids(3))).error
    assert (error.code, "`system`" in error.message, "once move" in error.message) == ("blocked", True, True)
    assert production.calls() == []
    for server, name, remembered in (
        (production, "production", 0),
        (ledger, "staging", 3),
        (production, "production", 3),
    ):
        project.connections({"acme": server.connection(writes="allow", system=name)})
        assert (await project.run(None, rows=ids(3))).output["remembered"] == remembered
    assert called(ledger, "create") == called(production, "create") == [0, 1, 2]


async def test_the_command_in_the_message_hands_the_keys_to_a_moved_server(project, ledger, production):
    await project.run(flow(ledger, ADD), rows=ids(2))
    error = (await project.run(flow(production, ADD), rows=ids(3))).error
    await cli(project, *shlex.split(error.message.partition("chainstay ")[2]))
    assert ((await project.run(None, rows=ids(3))).output["remembered"], called(production, "create")) == (2, [2])


async def test_a_new_credential_is_no_new_address(project, ledger, monkeypatch):
    project.write(flow(ledger, ADD, connection={"url": ledger.url + "?api_key=${ACME_KEY}"}))
    for key in ("first-key-123456", "second-key-654321"):
        monkeypatch.setenv("ACME_KEY", key)
        record = await project.run(None, rows=ids(2))
    assert (record.output["remembered"], "key-" in await cli(project, "once", "list")) == (2, False)


async def test_keys_are_listed_forgotten_and_moved_after_a_rename(project, ledger):
    ledger.fault(status=503, ran=True, where={"id": 2}, times=1)
    await project.run(flow(ledger, ADD), rows=ids(3))
    assert re.search(rf"flow +add +{ledger.url} +3", await cli(project, "once", "list"))
    assert re.findall(r" (\d) +(succeeded|in doubt)", await cli(project, "once", "list", "flow")) == [
        ("0", "succeeded"),
        ("1", "succeeded"),
        ("2", "in doubt"),
    ]
    assert (await asyncio.to_thread(project.cli, "once", "forget", "flow", "add", "1", "9")).returncode == 2
    await cli(project, "once", "forget", "flow", "add", "2")
    path = project.write(flow(ledger, ADD | {"id": "save"}))
    advice = (await cli(project, "check", path)).partition("After a rename: chainstay ")[2]
    await cli(project, *shlex.split(advice))
    assert "rename" not in await cli(project, "check", path)
    assert ((await project.run(None, rows=ids(3))).output["remembered"], called(ledger, "create")) == (2, [0, 1, 2, 2])
    renamed = path.rename(path.with_name("other.json"))
    assert "--to-flow other" in await cli(project, "check", renamed)


async def test_a_sub_flow_that_wrote_and_failed_is_carried_on_by_the_next_run(project, ledger):
    ledger.fault(refuse="busy", where={"id": 2}, times=2)
    project.write(flow(ledger, create("deep", 3)), "deeper")
    project.write(flow(ledger, create("a", 1), sub_flow("nested", "deeper"), create("b", 2)), "inner")
    project.write(flow(None, sub_flow("sub", "inner", once="k")))
    records = [await project.run(None) for _ in range(4)]
    assert [record.status for record in records] == ["failed", "failed", "completed", "completed"]
    assert (await project.retry(records[0].id)).status == "completed"
    assert called(ledger, "create") == [1, 2, 3]
    assert [[line["arguments"] for line in await project.audit(records[n].id)] for n in (0, 2)] == [
        [{"id": 1}, {"id": 3}, {"id": 2}, None],
        [{"id": 2}],
    ]


async def test_a_sub_flow_whose_write_step_was_renamed_between_runs_is_refused(project, ledger):
    project.write(flow(ledger, create("a", 1), call("b", "fail", message="no")), "inner")
    await project.run(flow(None, sub_flow("sub", "inner", once="k")))
    project.write(flow(ledger, create("renamed", 1)), "inner")
    assert ((await project.run(None)).error.code, called(ledger, "create")) == ("invalid_flow", [1])


async def test_an_agent_that_wrote_and_failed_is_carried_on_by_the_next_run(project, ledger, claude):
    endings = [status(400), "Done."]
    claude(
        lambda request: (
            endings.pop(0) if len(request["messages"]) > 1 else by_turn(reply(tool_use("create", {"id": 1})))(request)
        )
    )
    project.write(flow(ledger, {"id": "think", "type": "agent", "prompt": "Go.", "connections": ["acme"], "once": "k"}))
    first, second = await project.run(None), await project.run(None)
    assert (first.error.code, second.output["text"], called(ledger, "create")) == ("model_error", "Done.", [1])


@pytest.mark.parametrize("again", ["retry", "run"])
async def test_a_sub_flow_with_a_failed_row_is_not_remembered(project, ledger, again):
    ledger.fault(refuse="busy", where={"id": 3}, times=1)
    project.write(flow(ledger, each("add", "create", continue_on_error=True)), "inner")
    record = await project.run(flow(None, sub_flow("sub", "inner", rows="{{ rows }}", once="k")), rows=ids(5))
    record = await (project.retry(record.id) if again == "retry" else project.run(None, rows=ids(5)))
    assert (record.output["result"]["succeeded"], called(ledger, "create")) == (5, list(range(5)))


async def test_a_repeated_key_holds_up_no_other_sub_flow_and_overlapping_runs_share_the_work(project, ledger):
    project.write(flow(ledger, create("write", "{{ input.id }}")), "inner")
    project.write(flow(None, sub_flow("sub", "inner", for_each="{{ rows }}", input="{{ row }}", once="{{ row.id }}")))
    async with asyncio.timeout(60):
        records = await asyncio.gather(*(project.run(None, rows=[{"id": n} for n in (1, 2, 3, 1)]) for _ in range(2)))
    assert ([record.output["succeeded"] for record in records], called(ledger, "create")) == ([4, 4], [1, 2, 3])
    assert sum(record.output["remembered"] for record in records) == 5
