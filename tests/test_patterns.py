"""The integration patterns in flows/, as they are. tests/cli/test_hooks.py has the one that needs a port."""

import json
from pathlib import Path

import pytest

from chainstay.clients.tables import read_rows
from tests.support.claude_script import by_turn, reply, tool_use
from tests.support.flows import called

FLOWS = Path(__file__).parents[1] / "flows"


def example(name):
    return (FLOWS / f"{name}.yaml").read_text()


async def test_data_to_javascript_to_excel(project, ledger, claude, monkeypatch):
    monkeypatch.setenv("DATABASE_MCP_URL", ledger.url)
    orders = [{"customer": "=A", "amount": 1.5}, {"customer": "B", "amount": 9}, {"customer": "=A", "amount": 2}]
    claude(by_turn(reply(tool_use("list_items", {})), json.dumps({"orders": orders})))
    record = await project.run(example("report_to_excel"))
    assert list(read_rows(Path(record.output["path"]))) == [
        {"customer": "B", "total": 9},
        {"customer": "=A", "total": 3.5},
    ]
    assert len(ledger.calls("list_items")) == 1


@pytest.mark.parametrize("status", ["healthy", "unhealthy"])
async def test_check_branch_act_notify(project, ledger, claude, web, monkeypatch, status):
    monkeypatch.setenv("OPERATIONS_MCP_URL", ledger.url)
    monkeypatch.setenv("TEAM_WEBHOOK", web.url + "/hook")
    claude([json.dumps({"status": status, "reason": "slow"}), reply(tool_use("create", {"id": 1})), "Restarted it."])
    record = await project.run(example("health_watch"))
    if status == "unhealthy":
        record = await project.decide(record.id, "approve")
    told = [json.loads(request["body"])["text"] for request in web.seen]
    acted = ([1], ["checkout was unhealthy. Restarted it."]) if status == "unhealthy" else ([], [])
    assert (record.output["status"], (called(ledger, "create"), told)) == (status, acted)


async def test_one_system_to_another(project, ledger, monkeypatch):
    for name in ("CRM_MCP_URL", "BILLING_MCP_URL"):
        monkeypatch.setenv(name, ledger.url)
    outputs = [(await project.run(example("sync_systems"))).output for _ in range(2)]
    assert outputs == [{"message": "9 items are in billing, and 0 failed."}] * 2
    assert called(ledger, "create") == list(range(9))


async def test_a_nightly_job_handles_only_what_is_new(project, ledger, monkeypatch):
    for name in ("CRM_MCP_URL", "BILLING_MCP_URL"):
        monkeypatch.setenv(name, ledger.url)
    ledger.fault(error="busy", tool="create", where={"id": 4}, times=1)
    records = [await project.run(example("nightly_new_items")) for _ in range(3)]
    reports = [f"{new} new items were copied, and {failed} failed." for new, failed in ((8, 1), (1, 0), (0, 0))]
    assert [record.output["message"] for record in records] == reports
    assert (records[2].steps["copy"].rows.skipped, called(ledger, "create")) == (9, sorted([*range(9), 4]))
