"""Values in the blob store."""

import asyncio

import pytest

from chainstay.storage.blobs import Blobs, StoreError
from chainstay.storage.cipher import Cipher
from chainstay.storage.folder import Folder
from chainstay.storage.values import Values


async def test_rows_that_bring_the_same_content_at_once_write_it_once(tmp_path, monkeypatch):
    values, written, write = Values(Blobs(str(tmp_path), Cipher(None)), "run"), [], Folder.write

    def watched(folder, key, *rest):
        written.append(key)
        if len(written) == 1:
            raise OSError("the disk is full")
        return write(folder, key, *rest)

    monkeypatch.setattr(Folder, "write", watched)
    with pytest.raises(StoreError):
        values.store(b"[1]")
    [key] = set(await asyncio.gather(*(asyncio.to_thread(values.store, b"[1]") for _ in range(16))))
    assert (written, await values.blobs.load(key)) == ([key, key], [1])
