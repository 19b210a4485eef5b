"""A store's folder that goes away for a moment, as a network mount does."""

import os
from itertools import count

import pytest

from chainstay.storage.blobs import Blobs, LostBlobError, StoreError
from chainstay.storage.cipher import Cipher

OPERATIONS = {
    "read": (lambda blobs: blobs.find("run/kept"), b"kept"),
    "look": (lambda blobs: blobs.exists("run/kept"), True),
    "list": (lambda blobs: blobs.names("run"), ["kept"]),
    "create": (lambda blobs: blobs.create("run/new", b"new"), True),
    "create in a new folder": (lambda blobs: blobs.create("other/page/new", b"new"), True),
}


@pytest.mark.parametrize("operation", OPERATIONS)
async def test_a_folder_that_is_away_for_any_one_system_call_never_seems_to_lack_a_blob(
    tmp_path, monkeypatch, operation
):
    act, expected = OPERATIONS[operation]
    for moment in count():
        root, calls = tmp_path / f"store-{moment}", count()
        blobs = Blobs(str(root), Cipher(None))
        await blobs.put("run/kept", b"kept")

        def interrupted(function, root=root, calls=calls, moment=moment):
            def call(*arguments, **options):
                if next(calls) != moment:
                    return function(*arguments, **options)
                away = root.rename(tmp_path / "away")
                try:
                    return function(*arguments, **options)
                finally:
                    away.rename(root)  # Fails if another store has been begun in its place.

            return call

        with monkeypatch.context() as patch:
            for name in ("open", "stat", "access", "listdir", "link", "unlink", "replace", "mkdir"):
                patch.setattr(os, name, interrupted(getattr(os, name)))
            try:
                assert await act(blobs) == expected
            except LostBlobError:
                raise
            except StoreError as error:
                assert "its folder is gone" in str(error)
        if next(calls) <= moment:
            break
    assert moment > 0
