"""Child processes for a user's code, which can be killed whatever that code is doing.

A child's every reply is a kind and a length on a line, and then that many bytes. Its first says that it is ready.
"""

import asyncio
import os
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from chainstay import limits

_QUICK_CALLS = min(os.cpu_count() or 1, 4)
_QUICK_SECONDS = 0.1
_RETIRE_SECONDS = 1.0  # a child that worked this long may be holding much memory


class ChildEndedError(Exception):
    """The child ended without an answer."""


class ChildPool:
    """At most `size` children at work, and `spare` more kept for the next call. They see only `env`."""

    def __init__(self, command: Callable[[], Sequence[Any]], env: dict[str, str], *, size: int, spare: int) -> None:
        self._command = command
        self._env = env
        self._spare = spare
        self._idle: list[Process] = []
        self._children: dict[Process, asyncio.Task[Any]] = {}
        self._room = asyncio.Semaphore(size)
        self._quick = asyncio.Semaphore(_QUICK_CALLS)

    @asynccontextmanager
    async def child(self) -> AsyncIterator[Process]:
        """Lends a child. Quick calls queue for a few; one that runs long gives up its place, and the pool grows."""
        async with self._room:
            await self._quick.acquire()
            holding = True

            def make_way() -> None:
                nonlocal holding
                if holding:
                    holding = False
                    self._quick.release()

            timer = None
            child = None
            reusable = False
            try:
                self._idle = [each for each in self._idle if each.returncode is None]
                if self._idle:
                    child = self._idle.pop()
                else:
                    child = await self._start()
                    await read_reply(child)
                timer = asyncio.get_running_loop().call_later(_QUICK_SECONDS, make_way)
                started = time.monotonic()
                yield child
                reusable = time.monotonic() - started < _RETIRE_SECONDS and len(self._idle) < self._spare
            finally:
                if child and reusable:
                    self._idle.append(child)
                elif child:
                    _kill(child)
                if timer:
                    timer.cancel()
                make_way()

    async def close(self) -> None:
        self._idle.clear()
        for child in self._children:
            _kill(child)
        await asyncio.gather(*self._children.values())

    async def _start(self) -> Process:
        child = await asyncio.create_subprocess_exec(
            *map(str, self._command()),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            env=self._env,
            limit=limits.MB,
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        self._children[child] = asyncio.create_task(child.wait())
        self._children[child].add_done_callback(lambda _: self._children.pop(child))
        return child


async def read_reply(child: Process) -> tuple[bytes, bytes]:
    assert child.stdout
    try:
        kind, size = (await child.stdout.readuntil()).split()
        return kind, await child.stdout.readexactly(int(size))
    except (asyncio.IncompleteReadError, OSError):
        raise ChildEndedError from None


def _kill(child: Process) -> None:
    with suppress(ProcessLookupError):
        child.kill()
