"""`chainstay ui` and `worker --web`, as processes."""

import asyncio
import os
import signal

import psutil

from tests.support.console import TOKEN, Visitor, link_from, open_ui, tell_by_http
from tests.support.flows import call, called, flow
from tests.support.project import Project, until
from tests.support.servers import free_port
from tests.support.workers import Deployed


async def signed_in(found):
    visitor = Visitor(found["console"].partition("/?")[0])
    await visitor.get("/", 401)
    await visitor.get(found["console"])
    return visitor


async def test_ui_carries_on_another_folders_run_with_its_own_env_and_after_a_restart(idle_project, ledger):
    other = Project(idle_project.directory / "other", idle_project.address)
    other.env = idle_project.env
    for project, note in ((idle_project, "the console's"), (other, "its own")):
        (project.directory / ".env").write_text(f'NOTE="{note}"\n')
    gate = call("gate", "get", id=1)
    path = other.write(
        flow(ledger, call("one", "create", id=1), gate, call("two", "create", id=2, note="${NOTE}"), writes="ask")
    )
    run_id = f"-{os.urandom(4).hex()}"
    assert (await asyncio.to_thread(other.cli, "run", path, f"--id={run_id}")).returncode == 3

    process, found = await open_ui(idle_project, "--port", 0)
    assert found["ui"] is None
    async with await signed_in(found) as console:
        ledger.fault(tool="get", hold=True)
        await console.submit(await console.follow(await console.get(f"/runs/{run_id}"), "Review"), do="approve")
        await until(lambda: ledger.calls("get"))
    for each in [*psutil.Process(process.pid).children(), process]:
        each.kill()
    ledger.clear_faults()

    process, found = await open_ui(idle_project, "--port", 0)
    async with await signed_in(found) as console:
        page = await console.follow(await console.sees(f"/runs/{run_id}", "Approval two"), "Review")
        await console.submit(page, do="approve")
        assert (await idle_project.wait(run_id, for_people=True)).status == "completed"
    assert [each["arguments"] for each in ledger.calls("create")] == [{"id": 1}, {"id": 2, "note": "its own"}]
    await until(lambda: not any((idle_project.settings.home / "resuming").iterdir()))
    process.send_signal(signal.SIGINT)
    assert await asyncio.to_thread(process.wait, 60) == 0


async def test_a_worker_with_no_token_serves_links_and_keeps_the_console_locked(idle_project, ledger, web):
    port = free_port()
    worker = await Deployed(idle_project, "--web", port).ready()
    await worker.said("The console is locked")
    tell_by_http(idle_project, web)
    run = await idle_project.run(
        flow(ledger, call("write", "create", id=1), writes="ask", connection={"notify": "tell"})
    )
    link = await link_from(web)
    async with Visitor(f"http://127.0.0.1:{port}", TOKEN) as visitor:
        await visitor.get("/", 401)
        await visitor.submit(await visitor.get(link), do="approve")
    await idle_project.wait(run.id, for_people=True)
    assert called(ledger, "create") == [1]
    await worker.drain()
    assert link[-32:] not in worker.log.read_text()


def test_a_bad_address_or_a_weak_token_is_named(shell, monkeypatch):
    monkeypatch.setenv("CHAINSTAY_WEB_URL", "flows.example/console")
    assert "CHAINSTAY_WEB_URL: give a scheme and a host" in shell("ui", status=2).err
    monkeypatch.delenv("CHAINSTAY_WEB_URL")
    monkeypatch.setenv("CHAINSTAY_WEB_TOKEN", "hunter2")
    assert "CHAINSTAY_WEB_TOKEN: use 16 characters or more" in shell("ui", status=2).err
    monkeypatch.delenv("CHAINSTAY_WEB_TOKEN")
    ended = shell.cli("worker", "--web", "http")
    assert (ended.returncode, "--web takes PORT or HOST:PORT" in ended.stderr) == (2, True)
