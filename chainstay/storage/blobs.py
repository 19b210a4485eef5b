"""The blob store: a folder or S3, through one API."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, S3Store

from chainstay.errors import ChainstayError
from chainstay.json_values import digest
from chainstay.settings import Settings
from chainstay.storage.cipher import Cipher, LockedError


class StoreError(OSError):
    """The store failed. No call is blamed for it: the activity is tried again."""


class MissingBlobError(StoreError):
    pass


_SMALL = 32 * 1024
"""Writing less than this to a folder takes less time than handing it to another thread."""
STORE_ERRORS = (StoreError, LockedError)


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
    def __init__(self, location: str, cipher: Cipher) -> None:
        self.location = location
        self.cipher = cipher
        self._folder = None if "://" in location else Path(location).expanduser().absolute()
        with self._translated(""):
            if self._folder:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.store = LocalStore(self._folder, automatic_cleanup=False) if self._folder else _bucket(location)

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.blobs or str(settings.private_folder("blobs")), Cipher(settings.encryption_key))

    async def put(self, key: str, content: bytes, *, durable: bool = False) -> None:
        """`durable` waits for the disk, so that the blob outlasts a power cut."""
        if durable and self._folder:
            return await asyncio.to_thread(self._put_durably, self._folder, key, content)
        if self._folder and len(content) < _SMALL:
            return self.put_blocking(key, content)
        with self._translated(key):
            await obstore.put_async(self.store, key, self.cipher.seal(content))
        return None

    async def create(self, key: str, content: bytes) -> bool:
        """Puts the blob unless it exists, atomically."""
        with self._translated(key):
            try:
                await obstore.put_async(self.store, key, self.cipher.seal(content), mode="create")
            except AlreadyExistsError:
                return False
        return True

    async def get(self, key: str) -> bytes:
        with self._translated(key):
            content = await (await obstore.get_async(self.store, key)).bytes_async()
        return self.cipher.open(content.to_bytes())

    async def find(self, key: str) -> bytes | None:
        try:
            return await self.get(key)
        except MissingBlobError:
            return None

    async def get_all(self, keys: list[str]) -> list[bytes]:
        found: list[bytes] = []
        for start in range(0, len(keys), 32):
            found += await asyncio.gather(*map(self.get, keys[start : start + 32]))
        return found

    async def keys(self, prefix: str, *, few: bool = False) -> list[str]:
        with self._translated(prefix):
            listing = obstore.list(self.store, prefix)
            return sorted(
                meta["path"] for meta in (listing.collect() if few and self._folder else await listing.collect_async())
            )

    async def delete(self, key: str) -> None:
        with self._translated(key):
            await obstore.delete_async(self.store, key)

    async def walk(self, prefix: str) -> AsyncIterator[tuple[str, int, float]]:
        """The key, size and time of writing of each blob, without holding them all."""
        with self._translated(prefix):
            async for batch in obstore.list(self.store, prefix, chunk_size=1000):
                for meta in batch:
                    yield meta["path"], meta["size"], meta["last_modified"].timestamp()

    async def delete_folder(self, prefix: str, *, last: str) -> None:
        """The blob named `last` outlives the others, so that a removal which is cut short can be finished."""
        label = f"{prefix}/{last}"
        for keys in ([key for key in await self.keys(prefix) if key != label], [label]):
            with self._translated(prefix), suppress(FileNotFoundError):
                await obstore.delete_async(self.store, keys)
        if self._folder:
            await asyncio.to_thread(shutil.rmtree, self._folder / prefix, ignore_errors=True)
            with suppress(OSError):  # It is not empty.
                (self._folder / prefix).parent.rmdir()

    def remove_empty_folders(self, prefix: str, before: float) -> None:
        """Only those untouched since `before`: a new one is about to get its first blob. Blocks."""
        if self._folder:
            folders = (Path(path) for path, _, files in os.walk(self._folder / prefix, topdown=False) if not files)
            for folder in [folder for folder in folders if folder.stat().st_mtime < before]:
                with suppress(OSError):
                    folder.rmdir()

    def put_blocking(self, key: str, content: bytes) -> None:
        with self._translated(key):
            obstore.put(self.store, key, self.cipher.seal(content))

    def get_blocking(self, key: str) -> bytes:
        with self._translated(key):
            content = obstore.get(self.store, key).bytes()
        return self.cipher.open(content.to_bytes())

    def _put_durably(self, folder: Path, key: str, content: bytes) -> None:
        self.put_blocking(key, content)
        with self._translated(key):
            for path in (folder / key, (folder / key).parent):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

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
