"""Streamed text: live, whole, once, and outside history."""

import asyncio
import threading
import time
from contextlib import aclosing

from chainstay.storage.live_output import LiveOutput, LiveOutputReader
from tests.support.claude_script import CUT, by_turn, half_tool_use, hold, reply, tool_use
from tests.support.flows import flow, sub_flow
from tests.support.prompts import PUBLIC, agent, message, shown, watched


async def history_of(project, run_id):
    return (await project.runs.client.get_workflow_handle(run_id).fetch_history()).events


async def test_watchers_get_text_before_the_reply_ends_and_all_of_it_whenever_they_attach(project, claude, ledger):
    rest, go = "word " * 2000, threading.Event()
    claude([reply("First ", hold(go), rest, delay=0.0003)], routes={PUBLIC: ledger.url})
    handle = await project.start({"steps": [message()]})
    early = asyncio.create_task(watched(project, handle.id))

    async with aclosing(handle.follow()) as views:
        async for _, lines in views:
            if any(line["text"] == "First " for line in lines):
                break
    go.set()
    again = await watched(project, handle.id)

    for lines in (await early, again, await watched(project, handle.id)):
        assert shown(lines) == ("First " + rest, 0)
    assert len(await history_of(project, handle.id)) < 30


async def test_a_stream_cut_inside_a_tool_call_runs_nothing_and_is_withdrawn(project, claude, ledger):
    claude([reply("Sav", half_tool_use("create", {"id": 1, "note": "long"}), CUT), "Nothing to save."])

    record = await project.run(flow(ledger, agent()))

    assert shown(await watched(project, record.id)) == ("Nothing to save.", 1)
    assert (record.output["text"], record.steps["ask"].attempts, ledger.calls()) == ("Nothing to save.", 2, [])


async def test_history_grows_in_step_with_turns(project, claude, ledger):
    sizes = []
    for turns in (3, 12):
        api = claude([*[reply("text " * 200, tool_use("big", {"size": 1000}))] * turns, "Done."])
        step = agent(max_steps=20, account="a")
        record = await project.run(flow(ledger, step, accounts={"a": {"base_url": api.url}}, output=1))
        assert record.status == "completed"
        sizes.append(sum(event.ByteSize() for event in await history_of(project, record.id)))
    assert sizes[1] < 4 * sizes[0]


async def test_a_reader_finds_the_lines_of_a_worker_whose_clock_is_wrong(idle_project, monkeypatch):
    runtime = idle_project.runs.runtime
    reader, feed = LiveOutputReader(runtime.blobs, "root"), LiveOutput(runtime.blobs, "root", "step", runtime.secrets)
    assert await reader.read() == []

    feed.log("An hour behind")
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: int((time.time() - 3600) * 1e9))
        await feed.flush()

    assert [line["text"] for line in await reader.read(last=True)] == ["An hour behind"]
    assert await reader.read(last=True) == []


async def test_no_reply_for_a_row_is_streamed_at_any_depth(project, claude):
    claude(by_turn("Hello."))
    ask = agent(connections=[])
    project.write(flow(None, ask), "inner")
    project.write(flow(None, sub_flow("deeper", "inner")), "middle")
    tables = [each | {"for_each": [1, 2]} for each in (ask, sub_flow("sub", "middle"))]
    record = await project.run(flow(None, *tables, sub_flow("alone", "inner")))
    assert (record.status, shown(await watched(project, record.id))) == ("completed", ("Hello.", 0))
