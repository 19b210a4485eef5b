"""An agent whose worker is killed at each point of a three-turn run against server-filesystem."""

import asyncio
import sys
import threading
from collections import Counter

from tests.support import npm
from tests.support.claude_script import hold, reply, tool_use
from tests.support.project import until
from tests.support.prompts import agent, shown, turn_of, watched

# Runs a server and swallows the replies that mention LOST, so that a write is done and the worker has not heard.
LOSSY = """
import subprocess, sys
for line in subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE).stdout:
    if b"+LOST" not in line:
        sys.stdout.buffer.write(line)
        sys.stdout.flush()
"""
POINTS = ("turn0", "turn1", "turn2", "write0", "write1", "approval")


async def test_each_write_is_done_once_and_no_finished_turn_is_paid_for_again(idle_project, claude, tmp_path):
    project, folder, killed = idle_project, tmp_path / "files", threading.Event()
    folder.mkdir()

    def line(point, turn):
        return f"{'LOST' if point == f'write{turn}' else 'kept'} {turn}\n"

    def script(request):
        point, turn = request["messages"][0]["content"], turn_of(request)
        edit = {"path": str(folder / point), "edits": [{"oldText": "END", "newText": f"{line(point, turn)}END"}]}
        stall = [hold(killed)] if point == f"turn{turn}" else []
        return reply(f"Turn {turn}. ", *stall, *([tool_use("edit_file", edit)] if turn < 2 else []))

    api = claude(script)
    server = {"command": sys.executable, "args": ["-c", LOSSY, *npm.filesystem_command(folder)], "session": "shared"}
    gate = {"tool": "edit_file", "when": "'approval' in arguments.path", "action": "ask"}
    project.connections({"acme": server | {"writes": "allow", "guardrails": [gate], "concurrency": 8}})
    project.write({"steps": [agent(prompt="{{ input.point }}")]})
    worker = project.spawn_worker()
    runs = {}
    for point in POINTS:
        (folder / point).write_text("END\n")
        runs[point] = (await project.start(None, {"point": point})).id

    def asked():
        return Counter((request["messages"][0]["content"], turn_of(request)) for request in api.requests)

    await until(lambda: all(asked()[f"turn{turn}", turn] for turn in range(3)))
    await until(lambda: all("LOST" in (folder / f"write{turn}").read_text() for turn in range(2)))
    await project.wait(runs["approval"])
    worker.kill()
    worker.wait()
    killed.set()

    async def finish(point):
        record, decided = await project.wait(runs[point]), []
        while record.waiting:
            decided.append("approve" if record.waiting[0].kind == "approval" else "skip")
            record = await project.decide(record.id, decided[-1])
        return record, decided

    async with project.worker():
        ended = dict(zip(POINTS, await asyncio.gather(*map(finish, POINTS)), strict=True))

    for point, (record, decided) in ended.items():
        assert (record.status, record.usage["input_tokens"]) == ("completed", 30), record.error
        assert (folder / point).read_text() == f"{line(point, 0)}{line(point, 1)}END\n"
        assert [asked()[point, turn] for turn in range(3)] == [1 + (point == f"turn{turn}") for turn in range(3)]
        assert shown(await watched(project, record.id))[0] == "Turn 0. Turn 1. Turn 2. "
        people = {"write0": ["skip", "approve"], "write1": ["skip"], "approval": ["approve"] * 2}
        assert decided == people.get(point, [])
