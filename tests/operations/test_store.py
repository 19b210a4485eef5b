import asyncio
import shutil

import pytest

from chainstay.errors import ChainstayError
from chainstay.operations.executions import count_waiting
from chainstay.operations.store import check_store
from chainstay.storage.blobs import Blobs
from chainstay.storage.cipher import Cipher
from tests.support.project import until

OLD, NEW = "o" * 32, "n" * 32


async def join(project, *, new_store=False, **settings):
    runs = await project.connect(**settings)
    await check_store(runs.client, runs.runtime, project.settings.task_queue, new_store=new_store)


async def test_one_of_three_racing_creates_wins(store):
    blobs = Blobs(store, Cipher(None))
    won = await asyncio.gather(*(blobs.create("once/key", b"%d" % number) for number in range(3)))
    assert sum(won) == 1
    assert await blobs.get("once/key") == b"%d" % won.index(True)


async def test_workers_that_start_together_agree_and_a_stranger_is_refused(idle_project, store, tmp_path):
    await asyncio.gather(*(join(idle_project, blobs=store) for _ in range(3)))
    with pytest.raises(ChainstayError, match="CHAINSTAY_BLOBS") as refused:
        await join(idle_project, blobs=str(tmp_path / "other"))
    assert store in refused.value.message
    await join(idle_project, blobs=store)


async def test_of_two_first_workers_with_different_stores_one_is_refused(idle_project, tmp_path):
    joins = (join(idle_project, blobs=str(tmp_path / name)) for name in "ab")
    results = await asyncio.gather(*joins, return_exceptions=True)
    assert {type(each) for each in results} == {type(None), ChainstayError}


async def test_a_copy_is_the_same_store_and_an_emptied_one_is_not(idle_project, tmp_path):
    await join(idle_project, blobs=str(tmp_path / "a"))
    shutil.move(tmp_path / "a", tmp_path / "b")
    await join(idle_project, blobs=str(tmp_path / "b"))
    with pytest.raises(ChainstayError, match="--new-store"):
        await join(idle_project, blobs=str(tmp_path / "a"))


async def test_a_worker_needs_every_key_that_has_been_written_with(idle_project):
    for keys in (None, OLD, f"{OLD},{NEW}", f"{NEW},{OLD}"):
        await join(idle_project, encryption_key=keys)
    for keys in (None, OLD, NEW):
        with pytest.raises(ChainstayError, match="CHAINSTAY_ENCRYPTION_KEY"):
            await join(idle_project, encryption_key=keys)
    await join(idle_project, encryption_key=NEW, new_store=True)
    await join(idle_project, encryption_key=NEW)


async def test_moving_on_purpose_strands_no_open_run(idle_project, tmp_path):
    project, other = idle_project, str(tmp_path / "other")
    await join(project)

    async def waiting(count):
        return await count_waiting(project.runs.client, project.settings.task_queue) == count

    async with project.worker():
        record = await project.run({"steps": [{"id": "ask", "type": "approval", "message": "Go?"}]})
        await until(lambda: waiting(1))
    with pytest.raises(ChainstayError, match=f"{record.id} is still open"):
        await join(project, blobs=other, new_store=True)
    async with project.worker():
        await project.decide(record.id, "approve")
        await until(lambda: waiting(0))
    await join(project, blobs=other, new_store=True)
    await join(project, blobs=other)
    with pytest.raises(ChainstayError, match="is not the one"):
        await join(project)


async def test_a_store_that_cannot_be_used_says_why(idle_project, bucket, monkeypatch):
    with pytest.raises(ChainstayError, match="a folder or s3://"):
        await join(idle_project, blobs="memory://")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
    with pytest.raises(OSError, match=f"{bucket} failed"):
        await join(idle_project, blobs=bucket)
