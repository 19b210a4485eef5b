"""A store that is away, read-only, rolled back or damaged."""

import asyncio
import os
import shutil

import pytest

from chainstay.errors import ChainstayError
from chainstay.protocol.batch import JournalMark
from chainstay.storage.blobs import Blobs, LostBlobError
from chainstay.storage.cipher import Cipher
from chainstay.storage.entries import Entry
from chainstay.storage.folder import Folder
from chainstay.storage.journal import FencedError, Journal, SealedError, page_folder, read_page, seal_page
from tests.support.flows import call, called, create, each, flow, ids
from tests.support.project import until

SLOWLY = each("add", "slow_create", concurrency=4) | {"arguments": {"id": "{{ row.id }}", "seconds": 0.02}}
ASK = {"id": "ask", "type": "approval", "message": "Go?"}


def store(project):
    return project.settings.home / "blobs"


def restore(project, backup):
    store(project).rename(backup.with_name(f"newer-{os.urandom(3).hex()}"))
    shutil.copytree(backup, store(project))


async def held(handle):
    async def reason():
        return (await handle.view()).record.held

    return await until(reason)


async def test_of_two_attempts_the_slower_is_fenced_out_and_may_only_report_successes(tmp_path):
    blobs = Blobs(str(tmp_path), Cipher(None))
    first, second = (Journal(blobs, "unit", {"table": True}, JournalMark(), None) for _ in range(2))
    await first.open(0)
    first.add(0, Entry(i=0, state="sending", write=True))
    await first.commit()
    await second.open(0)
    second.add(0, Entry(i=0, state="doubt", write=True))
    await second.commit()
    first.add(0, Entry(i=0, state="ok", write=True))
    first.add(0, Entry(i=1, state="sending", write=True))
    with pytest.raises(FencedError):
        await first.commit()
    second.add(0, Entry(i=2, state="sending", write=True))
    await second.commit()
    page = await seal_page(blobs, "unit", 0)
    assert {index: entry["state"] for index, entry in page.entries.items()} == {0: "ok", 2: "sending"}
    second.add(0, Entry(i=3, state="sending", write=True))
    with pytest.raises(FencedError):
        await second.commit()
    with pytest.raises(SealedError):
        await Journal(blobs, "unit", {}, JournalMark(), None).open(0)
    (tmp_path / page_folder("unit", 0) / "s0000001").unlink()
    with pytest.raises(LostBlobError):
        await read_page(blobs, page_folder("unit", 0), at_least=4)


async def test_all_that_a_write_rests_on_is_synced_before_it_leaves(project, ledger, monkeypatch):
    unsynced, write = [], Folder.write

    def watched(self, key, content, sync, replace):
        unsynced.extend([] if sync else [key])
        return write(self, key, content, sync, replace)

    monkeypatch.setattr(Folder, "write", watched)
    project.write(flow(ledger, create("write", 9)), "inner")
    await project.run(
        flow(ledger, each("add", "create", once="{{ row.id }}"), {"id": "sub", "type": "flow", "flow": "inner"}),
        rows=ids(3),
    )
    assert (called(ledger, "create"), [key for key in unsynced if "/temporal-" not in key]) == ([0, 1, 2, 9], [])


async def test_a_store_that_is_read_only_for_a_while_leaves_no_doubt(project, ledger, monkeypatch):
    def refuse(*_):
        raise OSError(30, "Read-only file system")

    handle = await project.start(flow(ledger, SLOWLY | {"once": "{{ row.id }}"}), rows=ids(200))
    await until(lambda: len(ledger.calls()) > 20)
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "write", refuse)
        assert "Read-only" in await held(handle)
        await asyncio.sleep(4)
    assert ((await project.wait(handle.id)).output["succeeded"], called(ledger, "slow_create")) == (
        200,
        list(range(200)),
    )


async def test_a_store_that_is_away_holds_runs_at_every_stage_and_says_why(project, ledger):
    waiting = await project.run(flow(ledger, create("a", 1000), ASK, create("b", 1001)), name="waiting")
    table = await project.start(flow(ledger, SLOWLY), name="table", rows=ids(200))
    await until(lambda: len(ledger.calls()) > 20)
    away = store(project).rename(project.directory / "away")
    fresh = await project.start(flow(ledger, create("a", 1002)), name="fresh")
    await project.runs.client.get_workflow_handle(waiting.id).signal("decide", {"action": "approve"})
    handles = [table, fresh, project.runs.get(waiting.id)]
    assert all(["its folder is gone" in await held(handle) for handle in handles])
    away.rename(store(project))
    records = [await project.wait(handle.id, for_people=True) for handle in handles]
    assert [(record.status, record.held) for record in records] == [("completed", None)] * 3
    assert (called(ledger, "slow_create"), called(ledger, "create")) == (list(range(200)), [1000, 1001, 1002])


async def test_a_backup_restored_under_a_table_stops_it(project, ledger):
    ledger.fault(hold=True, where={"id": 10})
    handle = await project.start(
        flow(ledger, each("add", "create", concurrency=1, continue_on_error=True)), rows=ids(60)
    )
    await until(lambda: len(ledger.calls()) == 11)
    backup = shutil.copytree(store(project), project.directory / "backup")
    ledger.clear_faults()
    ledger.fault(hold=True, where={"id": 30})
    await until(lambda: len(ledger.calls()) == 31)
    restore(project, backup)
    ledger.clear_faults()
    error = (await project.wait(handle.id)).error
    assert (error.code, "lost entries" in error.message) == ("storage", True)
    with pytest.raises(ChainstayError, match="lost entries"):
        await project.retry(handle.id)
    assert called(ledger, "create") == list(range(31))


async def test_a_backup_restored_between_steps_or_before_a_retry_stops_the_run(project, ledger):
    record = await project.run(
        flow(ledger, ASK, each("add", "create"), ASK | {"id": "again"}, create("last", 99)), rows=ids(3)
    )
    backup = shutil.copytree(store(project), project.directory / "backup")
    await project.decide(record.id, "approve")
    newest = shutil.copytree(store(project), project.directory / "newest")
    restore(project, backup)
    assert (await project.decide(record.id, "approve")).error.code == "storage"
    with pytest.raises(ChainstayError, match="lost entries"):
        await project.retry(record.id, from_step="add", approved_by="test")
    restore(project, newest)
    assert (await project.retry(record.id, from_step="add", approved_by="test")).status == "completed"
    assert called(ledger, "create") == [0, 1, 2, 99]


async def test_whichever_blob_is_torn_a_retry_resends_nothing_and_nothing_ends_in_a_traceback(idle_project, ledger):
    project = idle_project
    ledger.fault(refuse="no", tool="get")
    chain = flow(
        ledger,
        create("one", 10, once="k"),
        each("add", "create", once="{{ row.id }}"),
        create("plain", 11),
        call("last", "get", id=1),
    )
    async with project.worker():
        await project.run(chain, rows=ids(2))
    count = len([path for path in store(project).rglob("*") if path.is_file()])
    for number in range(count):
        shutil.rmtree(store(project))
        (ledger.directory / "ledger.jsonl").write_text("")
        async with project.worker():
            record = await project.run(None, rows=ids(2))
        files = sorted(
            (path for path in store(project).rglob("*") if path.is_file()), key=lambda path: path.stat().st_mtime_ns
        )
        torn = files[number % len(files)]
        torn.write_bytes(torn.read_bytes()[: number % 2 * 9])
        async with project.worker():
            for act in (project.audit, project.rows_so_far, lambda name: project.retry(name, from_step="one")):
                try:
                    found = await act(record.id)
                except (ChainstayError, LostBlobError):
                    continue
                assert not getattr(found, "error", None) or found.error.code != "internal", (torn, found.error)
        assert called(ledger, "create") == [0, 1, 10, 11], torn


async def test_a_damaged_once_key_is_a_doubt(project, ledger):
    await project.run(flow(ledger, create("write", 1, once="k")))
    next(path for path in (store(project) / "once").rglob("*") if path.is_file()).write_bytes(b"")
    record = await project.run(None)
    assert (record.waiting[0].kind, called(ledger, "create")) == ("outcome_unknown", [1])
    assert ((await project.decide(record.id, "retry")).status, called(ledger, "create")) == ("completed", [1, 1])


async def test_audit_from_another_home_is_an_error(project, ledger):
    record = await project.run(flow(ledger, create("write", 1)))
    said = await asyncio.to_thread(
        project.cli, "audit", record.id, "--json", env={"CHAINSTAY_HOME": str(project.directory / "other")}
    )
    assert (said.returncode, said.stdout, "CHAINSTAY_BLOBS" in said.stderr) == (1, "", True)
