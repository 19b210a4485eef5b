import asyncio

import pytest

from chainstay.storage import signing
from chainstay.storage.blobs import Blobs, DamagedBlobError
from chainstay.storage.cipher import Cipher

OLD, NEW = "o" * 32, "n" * 32


def store(folder, keys=None):
    return Blobs(str(folder), Cipher(keys))


async def test_a_token_holds_only_for_its_purpose_its_content_and_its_store(tmp_path):
    ours, theirs = store(tmp_path / "ours"), store(tmp_path / "theirs")
    token = await signing.sign(ours, "wait", ["rün/1", 7])
    other = await signing.sign(theirs, "wait", ["rün/1", 7])
    assert await signing.verify(store(tmp_path / "ours"), "wait", token) == ["rün/1", 7]
    assert await signing.verify(ours, "callback", token) is None
    changed = [token[:at] + ("b" if token[at] == "a" else "a") + token[at + 1 :] for at in range(len(token))]
    for wrong in (other, "", ".", "é.é", token[:-1], f"{token}0", token.partition(".")[0], *changed):
        assert await signing.verify(ours, "wait", wrong) is None


async def test_workers_that_start_together_agree_on_one_key(tmp_path):
    assert len(set(await asyncio.gather(*(signing.sign(store(tmp_path), "wait", 1) for _ in range(8))))) == 1


async def test_a_token_outlasts_a_rotation_but_not_a_key_that_was_stored_in_the_clear(tmp_path):
    plain, old = [await signing.sign(store(tmp_path, keys), "wait", 1) for keys in (None, OLD)]
    new = await signing.sign(store(tmp_path, f"{NEW},{OLD}"), "wait", 1)
    for keys, valid in ((f"{NEW},{OLD}", [None, 1, 1]), (f"{OLD},{NEW}", [None, 1, 1]), (NEW, [None, None, 1])):
        assert [await signing.verify(store(tmp_path, keys), "wait", each) for each in (plain, old, new)] == valid


async def test_an_emptied_key_verifies_nothing(tmp_path):
    await store(tmp_path).put("signing/plain", b"")
    with pytest.raises(DamagedBlobError):
        await signing.verify(store(tmp_path), "wait", signing.seal(b"", "wait", 1))
