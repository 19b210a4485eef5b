"""Blobs as files in a folder, written so that a power cut leaves each one whole or absent."""

import asyncio
import os
import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from cachetools import LRUCache

T = TypeVar("T")
_DRAFT = "#"
"""With digits after it, this marks a file that is being written. obstore's listings leave those out too."""
_threads = ThreadPoolExecutor(32, thread_name_prefix="blobs")
"""They wait for the disk, so they are kept apart from the few threads that compute."""


class Folder:
    """The blob store's files. Its methods block."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._was_present = self.root.is_dir()
        self._synced: LRUCache[Path, bool] = LRUCache(4096)
        """Folders whose own names are known to be on disk."""
        self._lock = threading.Lock()

    async def in_thread(self, method: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(_threads, method, *arguments)

    def check_present(self) -> None:
        """A folder that has vanished must not pass for an empty one, in which no write was ever made."""
        with suppress(FileNotFoundError):
            os.close(self._open(""))

    def read(self, key: str, most: int | None = None) -> bytes:
        """Gives nothing for a file of more than `most` bytes."""
        with open(key, "rb", buffering=0, opener=lambda name, _: self._open(name)) as file:
            return b"" if most and os.fstat(file.fileno()).st_size > most else file.readall()

    def size(self, key: str) -> int:
        descriptor = self._open(key)
        try:
            return os.fstat(descriptor).st_size
        finally:
            os.close(descriptor)

    def names(self, prefix: str) -> list[str]:
        try:
            descriptor = self._open(prefix)
        except FileNotFoundError:
            return []
        try:
            return [name for name in os.listdir(descriptor) if _DRAFT not in name]  # noqa: PTH208
        finally:
            os.close(descriptor)

    def write(self, key: str, content: bytes, sync: bool, replace: bool) -> bool:
        try:
            return self._write(self.root / key, content, sync, replace)
        except FileNotFoundError:
            raise OSError("its folder is gone") from None

    def _open(self, key: str) -> int:
        """Looks within the opened root, so that a folder which was away for a moment never seems to lack the key."""
        try:
            root = os.open(self.root, os.O_RDONLY)
        except FileNotFoundError:
            if self._was_present:
                raise OSError("its folder is gone") from None
            raise
        self._was_present = True
        try:
            return os.open(f"./{key}", os.O_RDONLY, dir_fd=root)
        finally:
            os.close(root)

    def _write(self, path: Path, content: bytes, sync: bool, replace: bool) -> bool:
        """The content is synced under another name first, so the blob's own name never leads to half of it."""
        draft = Path(f"{path}{_DRAFT}{random.SystemRandom().getrandbits(48)}")
        try:
            file = draft.open("xb")
        except FileNotFoundError:
            self._make_folders(path.parent)
            file = draft.open("xb")
        try:
            with file:
                file.write(content)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            if replace:
                draft.replace(path)
            else:
                path.hardlink_to(draft)  # Unlike a rename, it fails if the name is taken, on NFS too.
            created = True
        except FileExistsError:
            created = False
        finally:
            draft.unlink(missing_ok=True)
        if sync:  # Even if the name was taken: that may be this write's own first try, which failed before this.
            self._sync_folders(path.parent)
        return created

    def remove_empty(self, prefix: str, before: float) -> None:
        folders = (Path(path) for path, _, files in os.walk(self.root / prefix, topdown=False) if not files)
        for folder in [folder for folder in folders if folder.stat().st_mtime < before]:
            with suppress(OSError):
                folder.rmdir()

    def _make_folders(self, folder: Path) -> None:
        self.check_present()
        if not self._was_present:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._was_present = True
        with self._lock:
            self._synced.pop(folder, None)
        self._make_below_root(folder)

    def _make_below_root(self, folder: Path) -> None:
        """Never the root itself, which would put an empty store in the place of one that has just gone."""
        if folder != self.root:
            try:
                folder.mkdir(exist_ok=True)
            except FileNotFoundError:
                self._make_below_root(folder.parent)
                folder.mkdir(exist_ok=True)

    def _sync_folders(self, folder: Path) -> None:
        """A file outlasts a power cut only if the name of each folder above it does."""
        done: list[Path] = []
        while True:
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
            with self._lock:
                if folder == self.root.parent or self._synced.get(folder):
                    self._synced.update(dict.fromkeys(done, True))
                    return
            done.append(folder)
            folder = folder.parent
