"""A lock that the processes of one machine take in turn. The system frees it when its holder dies."""

import asyncio
import fcntl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import BinaryIO

from chainstay.clients.mcp.slots import Queued

_POLL_SECONDS = 0.002


@asynccontextmanager
async def file_lock(path: Path, queued: Queued, patience: float) -> AsyncIterator[None]:
    """After `patience` seconds it goes on without the lock, since the holder must be a process that is suspended."""
    with path.open("ab", buffering=0) as lock:
        # The next in line holds this one, or a busy holder would take the lock back every time.
        with path.with_suffix(".next").open("ab", buffering=0) as line:
            await _take(line, queued, patience)
            await _take(lock, queued, patience)
        yield


async def _take(file: BinaryIO, queued: Queued, patience: float) -> None:
    until = time.monotonic() + patience
    while time.monotonic() < until:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            await queued()
            await asyncio.sleep(_POLL_SECONDS)
