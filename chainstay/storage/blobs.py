"""The blob store: a folder or S3, through one API. A blob is on disk when `put` returns, unless told otherwise."""

import asyncio
import os
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self, TypeVar

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, S3Store

from chainstay.errors import ChainstayError
from chainstay.json_values import digest, loads
from chainstay.settings import Settings
from chainstay.storage.cipher import Cipher, LockedError
from chainstay.storage.folder import Folder

T = TypeVar("T")


class StoreError(OSError):
    """The store failed. No call is blamed for it: the run waits until the store is back."""


class LostBlobError(StoreError):
    """The store answers, but no longer has something that it was given. Waiting would not help."""


class MissingBlobError(LostBlobError):
    """There is no such blob."""


class DamagedBlobError(LostBlobError):
    """The blob is empty or cut short."""


STORE_ERRORS = (StoreError, LockedError)
waits_out_outage: ContextVar[Callable[[StoreError, float], bool] | None] = ContextVar("waits_out_outage", default=None)
"""Is given a failure and the seconds since the first. While it says so, the operation is tried again."""

_SMALL = 32 * 1024
"""Writing less than this to a folder, unsynced, takes less time than handing it to another thread."""


def run_folder(run_id: str) -> str:
    """Everything that a run stores is under this prefix."""
    return f"runs/{digest(run_id.encode())}"


def _bucket(location: str) -> S3Store:
    if not location.startswith("s3://"):
        raise ChainstayError("invalid_input", "CHAINSTAY_BLOBS must be a folder or s3://BUCKET/PREFIX.")
    # The library refuses an http:// endpoint unless it is also told to allow one, which AWS's own tools do not need.
    plain = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
    return S3Store.from_url(location, client_options={"allow_http": True} if plain else None)


class Blobs:
    """Named bytes that every worker and command shares."""

    def __init__(self, location: str, cipher: Cipher) -> None:
        self.location = location
        self.cipher = cipher
        self._folder = None if "://" in location else Folder(Path(location).expanduser().absolute())
        # Rooted at "/", since the library insists that its root exists, and looking must not create the folder.
        self._prefix = f"{self._folder.root}/".lstrip("/") if self._folder else ""
        with self._translated(""):
            self._store = LocalStore() if self._folder else _bucket(location)

    @classmethod
    def of(cls, settings: Settings) -> Self:
        own = settings.private_folder("") / "blobs"
        if not settings.blobs and own.is_dir():  # Only a write creates it, or a folder that is away would seem empty.
            settings.private_folder("blobs")
        return cls(settings.blobs or str(own), Cipher(settings.encryption_key))

    async def put(self, key: str, content: bytes, *, sync: bool = True) -> None:
        await self._write(key, content, sync=sync, replace=True)

    async def create(self, key: str, content: bytes, *, sync: bool = True) -> bool:
        """Puts the blob unless it exists, atomically."""
        return await self._write(key, content, sync=sync, replace=False)

    async def get(self, key: str) -> bytes:
        async def read() -> bytes:
            if self._folder:
                return self._folder.read(key, _SMALL) or await self._folder.in_thread(self._folder.read, key)
            return (await (await obstore.get_async(self._store, key)).bytes_async()).to_bytes()

        return self.cipher.open(await self._patiently(key, read))

    async def find(self, key: str) -> bytes | None:
        try:
            return await self.get(key)
        except MissingBlobError:
            return None

    async def load(self, key: str, parse: Callable[[bytes], T] = loads) -> T:
        return self._parsed(key, await self.get(key), parse)

    async def load_if_there(self, key: str, parse: Callable[[bytes], T] = loads) -> T | None:
        content = await self.find(key)
        return None if content is None else self._parsed(key, content, parse)

    async def get_all(self, keys: list[str]) -> list[bytes]:
        if self._folder and len(keys) <= 32:
            return [await self.get(key) for key in keys]
        found: list[bytes] = []
        for start in range(0, len(keys), 32):
            found += await asyncio.gather(*map(self.get, keys[start : start + 32]))
        return found

    async def load_all(self, keys: list[str], parse: Callable[[bytes], T] = loads) -> list[T]:
        return [self._parsed(key, content, parse) for key, content in zip(keys, await self.get_all(keys), strict=True)]

    async def exists(self, key: str) -> bool:
        async def look() -> None:
            if self._folder:
                self._folder.check_has(key)
            else:
                await obstore.head_async(self._store, key)

        try:
            await self._patiently(key, look)
        except MissingBlobError:
            return False
        return True

    async def names(self, prefix: str) -> list[str]:
        """The blobs and folders directly in a folder, in order."""

        async def look() -> list[str]:
            if self._folder:
                return self._folder.names(prefix)
            found = await obstore.list_with_delimiter_async(self._store, prefix)
            paths = [*found["common_prefixes"], *(meta["path"] for meta in found["objects"])]
            return [path.rpartition("/")[2] for path in paths]

        return sorted(await self._patiently(prefix, look))

    async def keys(self, prefix: str) -> list[str]:
        """Every blob under a folder, at any depth, in order."""
        return sorted([key async for key, _, _ in self.walk(prefix)])

    async def walk(self, prefix: str) -> AsyncIterator[tuple[str, int, float]]:
        """The key, size and time of writing of each blob, without holding them all."""
        with self._translated(prefix):
            if self._folder:
                self._folder.check_present()
            async for batch in obstore.list(self._store, self._prefix + prefix, chunk_size=1000):
                for meta in batch:
                    yield meta["path"].removeprefix(self._prefix), meta["size"], meta["last_modified"].timestamp()

    async def delete(self, *keys: str) -> None:
        async def remove() -> None:
            try:
                await obstore.delete_async(self._store, [self._prefix + key for key in keys])
            except FileNotFoundError:
                if self._folder:
                    self._folder.check_present()

        await self._patiently("", remove)

    async def delete_folder(self, prefix: str, *, last: str) -> None:
        """The blob named `last` outlives the others, so that a removal which is cut short can be finished."""
        label = f"{prefix}/{last}"
        await self.delete(*(key for key in await self.keys(prefix) if key != label))
        await self.delete(label)
        if self._folder:
            await asyncio.to_thread(shutil.rmtree, self._folder.root / prefix, ignore_errors=True)
            with suppress(OSError):  # It is not empty.
                (self._folder.root / prefix).parent.rmdir()

    def remove_empty_folders(self, prefix: str, before: float) -> None:
        """Only those untouched since `before`: a new one is about to get its first blob. Blocks."""
        if self._folder:
            self._folder.remove_empty(prefix, before)

    def put_blocking(self, key: str, content: bytes) -> None:
        sealed, folder = self.cipher.seal(content), self._folder
        self._patiently_blocking(
            key, lambda: folder.write(key, sealed, True, True) if folder else obstore.put(self._store, key, sealed)
        )

    def load_blocking(self, key: str, parse: Callable[[bytes], T] = loads) -> T:
        folder = self._folder
        content = self._patiently_blocking(
            key, lambda: folder.read(key) if folder else obstore.get(self._store, key).bytes().to_bytes()
        )
        return self._parsed(key, self.cipher.open(content), parse)

    async def _write(self, key: str, content: bytes, *, sync: bool, replace: bool) -> bool:
        sealed = self.cipher.seal(content)

        async def write() -> bool:
            if self._folder and (sync or len(sealed) > _SMALL):
                return await self._folder.in_thread(self._folder.write, key, sealed, sync, replace)
            if self._folder:
                return self._folder.write(key, sealed, sync, replace)
            try:
                await obstore.put_async(self._store, key, sealed, mode="overwrite" if replace else "create")
            except AlreadyExistsError:
                return False
            return True

        return await self._patiently(key, write)

    async def _patiently(self, key: str, operation: Callable[[], Awaitable[T]]) -> T:
        began = time.monotonic()
        while True:
            try:
                with self._translated(key):
                    return await operation()
            except StoreError as error:
                await asyncio.sleep(_next_try(error, began))

    def _patiently_blocking(self, key: str, operation: Callable[[], Any]) -> Any:
        began = time.monotonic()
        while True:
            try:
                with self._translated(key):
                    return operation()
            except StoreError as error:
                time.sleep(_next_try(error, began))

    def _parsed(self, key: str, content: bytes, parse: Callable[[bytes], T]) -> T:
        try:
            return parse(content)
        except ValueError:
            raise DamagedBlobError(
                f"{key} in the blob store {self.location} is {'damaged' if content else 'empty'}. "
                "Restore it from a backup."
            ) from None

    @contextmanager
    def _translated(self, key: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise MissingBlobError(
                f"{key} is not in the blob store {self.location}. "
                "Every worker and command needs the same store: set CHAINSTAY_BLOBS."
            ) from None
        except (BaseError, OSError) as error:
            raise StoreError(f"The blob store {self.location} failed: {str(error).splitlines()[0]}") from None


def _next_try(error: StoreError, began: float) -> float:
    """The seconds until a failed operation is tried again. Raises the error if it is not to be."""
    waited, goes_on = time.monotonic() - began, waits_out_outage.get()
    if isinstance(error, LostBlobError) or not (goes_on and goes_on(error, waited)):
        raise error
    return min(max(waited / 2, 0.05), 2.0)
