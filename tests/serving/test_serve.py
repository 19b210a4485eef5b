"""Flows as MCP tools."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from unittest.mock import Mock

import httpx2
import pytest
from mcp import Client

from chainstay.errors import ChainstayError
from chainstay.serving import tools as flow_tools
from chainstay.serving.server import FlowServer
from chainstay.serving.transports import listen
from chainstay.worker import build_worker
from tests.support import npm
from tests.support.flows import call, each, flow, ids, value
from tests.support.project import until


@pytest.fixture
async def server(idle_project):
    tools = flow_tools.FlowTools(idle_project.runs)
    async with build_worker(idle_project.runs.client, tools.task_queue):
        yield FlowServer(tools)


async def report(client, tool, /, **arguments):
    result = await client.call_tool(tool, arguments)
    assert json.loads(result.content[0].text) == result.structured_content
    return result.structured_content | {"is_error": result.is_error}


def test_the_typescript_client_calls_a_flow_over_stdio(idle_project, ledger):
    steps = {"id": "say", "type": "log", "message": "hello"}, call("look", "get", id="{{ input.id }}")
    fields = {"description": "Looks up.", "inputs": {"id": {"type": "integer"}}, "output": "{{ steps.look.result }}"}
    idle_project.write(flow(ledger, *steps, **fields), "lookup")
    idle_project.write("steps: [", "broken")
    npm.install()
    client = [npm.MODULES / ".bin" / "node", npm.ROOT / "client.mjs", "lookup", '{"id": 7}']
    done = subprocess.run(
        [*client, sys.executable, "-m", "chainstay", "serve"],
        cwd=idle_project.directory,
        env=os.environ | idle_project.env,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "broken.yaml" in done.stderr) == (0, True), done.stderr
    seen = json.loads(done.stdout)
    assert [tool["name"] for tool in seen["tools"]] == ["lookup", "chainstay_status", "chainstay_cancel"]
    tool = seen["tools"][0]
    assert (tool["description"], tool["inputSchema"]["required"]) == ("Looks up.", ["id"])
    assert (seen["result"]["structuredContent"]["output"], seen["errors"]) == ({"name": "item 7", "id": 7}, [])


async def test_read_only_is_claimed_only_where_it_is_proved(idle_project, ledger, server):
    def http(method):
        return {"id": "h", "type": "http", "method": method, "url": ledger.url}

    def agent(**fields):
        return {"id": "a", "type": "agent", "prompt": "Go.", **fields}

    get = call("a", "get", id=1)
    reading = {
        "hinted": flow(ledger, get, value("b", x=1), http("get")),
        "vouched": flow(ledger, call("a", "count"), connection={"read_only": ["count"]}),
        "sub": flow(None, {"id": "s", "type": "flow", "flow": "hinted"}),
        "agent_kept_to_reads": flow(ledger, agent(connections=["acme"]), connection={"tools": ["get"]}),
    }
    others = {
        "write": flow(ledger, get, call("b", "create", id=1)),
        "governed": flow(ledger, call("a", "governed", id=1)),
        "missing": flow(ledger, call("a", "gone")),
        "chosen_tool": flow(ledger, call("a", "{{ input.tool | default('get') }}")),
        "chosen_method": flow(None, http("{{ 'POST' if input is defined else 'GET' }}")),
        "post": flow(None, http("POST")),
        "file": flow(None, {"id": "w", "type": "write_table", "path": "x.csv", "rows": []}),
        "sub_write": flow(None, {"id": "s", "type": "flow", "flow": "write"}),
        "notifies": flow(ledger, get, connection={"notify": "post"}),
        "down": flow(ledger, get, connection={"url": f"{ledger.url}/nowhere"}),
        "agent_free": flow(ledger, agent(connections=["acme"])),
        "agent_posting": flow(None, agent(tools=[http("POST")])),
    }
    for name, written in (reading | others).items():
        idle_project.write(written, name)
    async with Client(server) as client:
        hints = {tool.name: tool.annotations.read_only_hint for tool in (await client.list_tools()).tools[:-2]}
    assert hints == dict.fromkeys(reading, True) | dict.fromkeys(others, False)
    assert ledger.calls() == []


async def test_a_write_waits_for_a_person_whatever_the_client_sends(idle_project, ledger, server):
    idle_project.write(flow(ledger, each("save", "create"), writes="ask"))
    async with Client(server) as client:
        assert (await client.list_tools()).tools[0].input_schema["required"] == ["rows"]
        waiting = await report(client, "flow", rows=ids(2), yes=True, options={"approved_by": "me"})
        assert (waiting["status"], waiting["waiting"][0]["kind"]) == ("waiting", "approval")
        assert (await report(client, "approve", id=waiting["id"]))["error"]["code"] == "unknown_tool"
        assert ledger.calls() == []
        await idle_project.decide(waiting["id"], "approve")
        assert (await report(client, "chainstay_status", id=waiting["id"]))["output"]["succeeded"] == 2


async def test_a_restarted_server_carries_its_runs_on(idle_project):
    idle_project.write(flow(None, {"id": "go", "type": "approval", "message": "Go?"}))
    before = flow_tools.FlowTools(idle_project.runs)
    async with build_worker(idle_project.runs.client, before.task_queue):
        waiting = await before.call("flow", {})
    after = flow_tools.FlowTools(await idle_project.connect())
    async with build_worker(idle_project.runs.client, after.task_queue):
        approved = await asyncio.to_thread(idle_project.cli, "approve", waiting["id"])
        assert approved.returncode == 0, approved.stderr
        await idle_project.wait(waiting["id"], for_people=True)
        assert (await after.call("chainstay_status", {"id": waiting["id"]}))["output"]["approved"] is True


async def test_a_long_run_gives_its_id_and_only_served_runs_are_known(idle_project, server, monkeypatch):
    idle_project.write(flow(None, {"id": "w", "type": "wait", "duration": "1h"}, inputs={}))
    other = await idle_project.start(None)
    async with Client(server) as client:
        with monkeypatch.context() as patch:
            patch.setattr(flow_tools, "PATIENCE", 0.2)
            running = await report(client, "flow")
        assert (running["status"], running["is_error"]) == ("running", False)
        cancelled = await report(client, "chainstay_cancel", id=running["id"])
        assert (cancelled["status"], cancelled["is_error"]) == ("cancelled", False)
        for run_id in (other.id, "nothing", "", 5):
            refused = await report(client, "chainstay_cancel", id=run_id)
            assert (refused["is_error"], "status" in refused) == (True, False)
        assert (await report(client, "flow", stray=1))["error"]["code"] == "invalid_input"
    assert (await other.view()).record.status == "running"


async def test_http_checks_the_token_host_and_origin(idle_project):
    process = idle_project.spawn("serve", "--port", "0", env={"CHAINSTAY_SERVE_TOKEN": "made-up-token"})
    url = (await asyncio.to_thread(process.stderr.readline)).split()[-1]
    assert url.startswith("http://127.0.0.1:")
    token = {"Authorization": "Bearer made-up-token", "Accept": "application/json, text/event-stream"}
    async with httpx2.AsyncClient(headers=token, timeout=30) as web:
        wrong = [{"Authorization": "Bearer no"}, {"Host": "other.example"}, {"Origin": "http://other.example"}]
        assert [(await web.post(url, json={}, headers=each)).status_code for each in wrong] == [401, 421, 403]

    idle_project.connections({"served": {"url": url, "token": "made-up-token", "writes": "allow"}})
    idle_project.write(flow(None, {"id": "f", "type": "fail", "message": "No."}) | {"name": "Say no!"})
    async with idle_project.worker():
        tools = await (await idle_project.runs.start("discover_tools", {"connection": "served"})).result()
        name = tools["tools"][0]["name"]
        run = await idle_project.runs.start("mcp_call", {"connection": "served", "tool": name})
        assert name.startswith("Say_no_")
        assert "No." in (await idle_project.wait(run.id)).error.message
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 0


async def test_a_client_is_told_when_the_files_change(idle_project):
    process = idle_project.spawn("serve", stdin=subprocess.PIPE)

    def send(**message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=process.stdin, flush=True)

    async def receive():
        return json.loads(await asyncio.to_thread(process.stdout.readline))

    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    send(id=1, method="initialize", params=hello)
    assert (await receive())["result"]["capabilities"]["tools"] == {"listChanged": True}
    send(method="notifications/initialized")
    send(id=2, method="tools/list")
    assert len((await receive())["result"]["tools"]) == 2
    idle_project.write(flow(None, value("a", x=1)))
    assert (await receive())["method"] == "notifications/tools/list_changed"
    process.send_signal(signal.SIGTERM)
    await until(lambda: process.poll() is not None)
    assert (process.returncode, process.stdout.read()) == (0, "")


def test_any_address_but_loopback_needs_a_token(monkeypatch):
    unbound = lambda address, **_: Mock(getsockname=lambda: address)  # noqa: E731
    monkeypatch.setattr("socket.create_server", unbound)
    for host in ("0.0.0.0", "::"):
        with pytest.raises(ChainstayError, match="CHAINSTAY_SERVE_TOKEN"):
            listen(host, 1, "")
        assert listen(host, 1, "made-up-token").getsockname()[0] == host
