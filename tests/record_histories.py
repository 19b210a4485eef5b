"""Saves a history of each kind of run, and the blobs of a failed one, for later releases to be tested against.

    python -m tests.record_histories

It writes tests/histories/format-N, and is run once for each format.
"""

import asyncio
import gzip
import json
import os
import re
import socket
import tempfile
from pathlib import Path
from unittest.mock import patch

from chainstay.connections.pause import set_pause
from chainstay.engine.first_state import TUNING
from chainstay.protocol.messages import FORMAT
from tests.support.claude_script import by_turn, reply, tool_use
from tests.support.claude_server import FakeClaude
from tests.support.flows import CONFIRM, call, each, flow, ids, value
from tests.support.project import Project
from tests.support.servers import Ledger
from tests.support.temporal import Temporal

FOLDER = Path(__file__).with_name("histories") / f"format-{FORMAT}"
GUARDED, LOCAL, LIMITED = ({"connection": name} for name in ("guarded", "local", "limited"))
KINDS = {
    "chain": [
        call("a", "get", id=1),
        value("b") | {"when": False},
        call("c", "create", id=1) | {"delay_before": "50ms"},
    ],
    "fan_out": [*(call(name, "get", id=1) | {"needs": []} for name in "abc"), value("join") | {"needs": list("abc")}],
    "routes": [value("a") | {"route": "x"}, value("b") | {"after": {"a": "x"}}, value("c") | {"after": {"a": "y"}}],
    "caught": [call("a", "fail", message="no"), call("b", "get", id=1) | {"catches": ["a"], "recover": True}],
    "failed": [
        call("a", "slow", seconds=30),
        {"id": "b", "type": "fail", "message": "no", "needs": [], "delay_before": 0.3},
    ],
    "rounds": [
        call("a", "list_items") | {"repeat": {"until": "previous is not none", "collect": "items", "every": "50ms"}}
    ],
    "table": [each("a", "get"), each("b", "create", over="steps.a.rows") | LIMITED],
    "approval": [each("a", "create") | GUARDED, {"id": "b", "type": "approval", "message": "Go?"}],
    "doubt": [call("a", "create", id=9) | {"once": "9", "timeout": "500ms"}],
    "confirmed": [each("a", "create", confirm=CONFIRM, once="{{ row.id }}")],
    "paused": [call("a", "get", id=1) | {"connection": "held"}],
    "overflow": [call(f"s{n}", "create", id=n, note="{{ 'x' * 9000 }}") | GUARDED | {"needs": []} for n in range(3)],
    "question": [call("a", "ask")],
    "session": [call("a", "count") | LOCAL, call("b", "count") | LOCAL],
    "sub_flows": [{"id": "a", "type": "flow", "flow": "inner", "for_each": "{{ rows }}", "concurrency": 2}],
    "agent": [{"id": "a", "type": "agent", "prompt": "Go.", "connections": ["guarded"]}],
    "message": [{"id": "a", "type": "mcp_message", "prompt": "Go.", "connections": ["acme"]}],
    "events": [
        {"id": "a", "type": "wait_for", "event": "paid-{{ row.id }}", "for_each": "{{ rows }}"},
        {"id": "b", "type": "flow", "flow": "listens", "needs": []},
    ],
    "cancelled": [{"id": "a", "type": "wait", "duration": "1h"}],
    "retried": [call("a", "create", id=7), each("b", "put", concurrency=1), value("c", done="{{ steps.b.succeeded }}")],
}


async def settle(project, run_id):
    record = await project.wait(run_id)
    while record.waiting:
        action = {"question": "answer", "approval": "approve", "outcome_unknown": "skip"}[record.waiting[0].kind]
        record = await project.decide(run_id, action, value={"region": "eu"})
    return record


async def record_all(project, remote):
    project.write(flow(None, call("a", "create", id=1) | GUARDED), "inner")
    project.write(flow(None, {"id": "a", "type": "log", "message": "{{ input.kind }}"}), "tell")
    project.write(flow(None, {"id": "a", "type": "wait_for", "event": "paid-2"}, remember={"n": 1}), "listens")
    project.write(flow(None, {"id": "a", "type": "log", "message": "{{ input.status }}"}), "alert")
    await set_pause(project.runs.client, "held", "all")
    for kind, steps in KINDS.items():
        if kind == "confirmed":
            remote.fault(status=503, ran=True, tool="create", times=1)
        if kind == "doubt":  # An earlier run leaves the key in doubt.
            remote.fault(status=503, ran=True, tool="create", times=1)
            await project.run(flow(None, *steps), name=kind)
        if kind == "retried":
            remote.fault(error="busy", tool="put", where={"id": 1}, times=1)
        handle = await project.runs.start(project.write(flow(None, *steps), kind).stem, {"rows": ids(3)}, id=kind)
        if kind == "paused":
            await asyncio.sleep(1.5)
            await set_pause(project.runs.client, "held", None)
        for row in ids(3) if kind == "events" else ():
            await asyncio.sleep(0.5)
            await project.runs.client.get_workflow_handle(kind).signal("event", f"paid-{row['id']}")
        if kind == "cancelled":
            await asyncio.sleep(0.5)
            await handle.cancel()
        await settle(project, kind)
    await save_blobs(project, (await handle.view()).run)
    await project.retry("retried")
    long = value("count", n="{{ (previous.n or 0) + 1 }}") | {"repeat": {"until": "result.n == 30", "every": "1ms"}}
    project.write(flow(None, long, {"id": "sub", "type": "flow", "flow": "inner", "needs": []}), "continued")
    with patch.object(TUNING, "long_history", 100):
        await project.runs.start("continued", id="continued")
        await asyncio.sleep(5)
        await settle(project, "continued")


async def save_blobs(project, run):
    blobs = project.runs.runtime.blobs
    texts = {
        key: (await blobs.get(key)).decode().replace(str(project.directory), "")
        for key in await blobs.keys(run.journal)
    }
    (FOLDER / "failed_run.blobs").write_text(json.dumps(texts, indent=1))


async def save_histories(client):
    await asyncio.sleep(2)  # The list of runs lags a little.
    async for found in client.list_workflows():
        history = await client.get_workflow_handle(found.id, run_id=found.run_id).fetch_history()
        text = re.sub(r'"stackTrace": "(?:[^"\\]|\\.)*"', '"stackTrace": ""', history.to_json())
        name = f"{found.workflow_type.removeprefix('chainstay.')}-{found.run_id[-6:]}.json.gz"
        saved = json.dumps({"id": found.id, "history": json.loads(text)}, separators=(",", ":"))
        (FOLDER / name).write_bytes(gzip.compress(saved.encode(), mtime=0))


async def main(directory):
    script = by_turn(reply(tool_use("get", {"id": 1}), tool_use("create", {"id": 2})), "Done.")
    with (
        Temporal(directory) as temporal,
        Ledger(directory) as remote,
        Ledger(directory, "stdio", handshake=True) as local,
        FakeClaude(script) as claude,
        patch.dict(os.environ, claude.environment(), clear=True),
        patch.object(socket, "gethostname", lambda: "worker"),
    ):
        project = Project(directory, temporal.address)
        project.connections(
            {
                "acme": remote.connection(writes="allow"),
                "held": remote.connection(),
                "guarded": remote.connection(notify="tell"),
                "limited": remote.connection(writes="allow", rate_limit={"per_second": 50}),
                "local": local.connection(writes="allow"),
            },
            on_failure="alert",
        )
        async with project.worker():
            await record_all(project, remote)
        await save_histories(project.runs.client)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch).resolve()))
