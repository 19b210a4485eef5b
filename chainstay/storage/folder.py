"""Blobs as files in a folder, written so that a power cut leaves each one whole or absent.

Paths are plain text here: `pathlib` and Python's files would double the cost of a write.
"""
# ruff: noqa: PTH102, PTH108, PTH120, PTH123, PTH208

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
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_chance = random.Random()
_threads = ThreadPoolExecutor(32, thread_name_prefix="blobs")
"""They wait for the disk, so they are kept apart from the few threads that compute."""


class Folder:
    """The blob store's files. Its methods block."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._root, self._above_root = str(self.root), str(self.root.parent)
        self._was_present = self.root.is_dir()
        self._synced: LRUCache[str, bool] = LRUCache(4096)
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
        with open(self._open(key), "rb", buffering=0) as file:
            return b"" if most and os.fstat(file.fileno()).st_size > most else file.readall()

    def check_has(self, key: str) -> None:
        if not os.access(f"{self._root}/{key}", os.F_OK):
            os.close(self._open(key))

    def names(self, prefix: str) -> list[str]:
        try:
            descriptor = self._open(prefix)
        except FileNotFoundError:
            return []
        try:
            return [name for name in os.listdir(descriptor) if _DRAFT not in name]
        finally:
            os.close(descriptor)

    def write(self, key: str, content: bytes, sync: bool, replace: bool) -> bool:
        try:
            return self._write(f"{self._root}/{key}", content, sync, replace)
        except FileNotFoundError:
            raise OSError("its folder is gone") from None

    def _open(self, key: str) -> int:
        """Looks within the opened root, so that a folder which was away for a moment never seems to lack the key."""
        try:
            root = os.open(self._root, os.O_RDONLY)
        except FileNotFoundError:
            if self._was_present:
                raise OSError("its folder is gone") from None
            raise
        self._was_present = True
        try:
            return os.open(f"./{key}", os.O_RDONLY, dir_fd=root)
        finally:
            os.close(root)

    def _write(self, path: str, content: bytes, sync: bool, replace: bool) -> bool:
        """The content is synced under another name first, so the blob's own name never leads to half of it."""
        draft, folder = f"{path}{_DRAFT}{_chance.getrandbits(48)}", os.path.dirname(path)
        try:
            file = os.open(draft, _NEW_FILE, 0o666)
        except FileNotFoundError:
            self._make_folders(folder)
            file = os.open(draft, _NEW_FILE, 0o666)
        created = False
        try:
            try:
                left = memoryview(content)
                while left:
                    left = left[os.write(file, left) :]
                if sync:
                    os.fsync(file)
            finally:
                os.close(file)
            with suppress(FileExistsError):  # Unlike a rename, a link fails if the name is taken, on NFS too.
                (os.replace if replace else os.link)(draft, path)
                created = True
        finally:
            if not (created and replace):
                with suppress(FileNotFoundError):
                    os.unlink(draft)
        if sync:  # Even if the name was taken: that may be this write's own first try, which failed before this.
            self._sync_folders(folder)
        return created

    def remove_empty(self, prefix: str, before: float) -> None:
        folders = (Path(path) for path, _, files in os.walk(self.root / prefix, topdown=False) if not files)
        for folder in [folder for folder in folders if folder.stat().st_mtime < before]:
            with suppress(OSError):
                folder.rmdir()

    def _make_folders(self, folder: str) -> None:
        """Never a root that has been there, which would put an empty store in the place of one that has just gone."""
        if not self._was_present:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._was_present = True
        with self._lock:
            self._synced.pop(folder, None)
        if folder != self._root:
            with suppress(FileExistsError):
                try:
                    os.mkdir(folder)
                except FileNotFoundError:
                    self._make_folders(os.path.dirname(folder))
                    os.mkdir(folder)

    def _sync_folders(self, folder: str) -> None:
        """A file outlasts a power cut only if the name of each folder above it does."""
        done: list[str] = []
        while True:
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
            with self._lock:
                if folder == self._above_root or self._synced.get(folder):
                    self._synced.update(dict.fromkeys(done, True))
                    return
            done.append(folder)
            folder = os.path.dirname(folder)
