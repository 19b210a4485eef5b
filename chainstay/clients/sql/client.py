"""Runs queries in child processes, so that none can stall the worker or take its memory.

Tables go to and fro through pipes, a page at a time: a temporary file would lie outside the store's encryption.
"""

import asyncio
import os
import sys
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from chainstay import limits
from chainstay.clients.child_pool import ChildEndedError, ChildPool, read_reply
from chainstay.clients.sql.query import OUT_OF_MEMORY, InputTable, Query, frame, out_of_memory
from chainstay.errors import ChainstayError
from chainstay.json_values import dumps, loads

_PROCESSES = 8
_SPARE = 2


class Result:
    """A query's answer. `columns` and `notes` are filled when the last page has been read."""

    def __init__(self, child: Process) -> None:
        self._child = child
        self.columns: list[str] = []
        self.notes: list[str] = []

    async def pages(self) -> AsyncIterator[tuple[bytes, int]]:
        while (reply := await read_reply(self._child))[0] == b"page":
            count, _, content = reply[1].partition(b"\n")
            yield content, int(count)
        end = loads(reply[1])
        if reply[0] == b"error":
            raise ChainstayError(*end)
        self.columns += end["columns"]
        self.notes += end["notes"]


class DuckDB:
    def __init__(self) -> None:
        env = {"PYTHONPATH": os.pathsep.join(sys.path), "TZ": "UTC"}
        self._pool = ChildPool(_command, env, size=_PROCESSES, spare=_SPARE)

    @asynccontextmanager
    async def select(
        self, query: Query, tables: dict[str, InputTable], params: InputTable, seconds: float
    ) -> AsyncIterator[Result]:
        """`params` is a table of one row. Reading the result counts towards `seconds`."""
        async with self._child(seconds) as child:
            for name, source in (*tables.items(), (None, params)):
                await _send(child, b"table", dumps([name, source.columns]))
                async for page in source.pages:
                    await _send(child, b"page", page)
            await _send(child, b"select", dumps(query))
            yield Result(child)

    async def problem(self, text: str, tables: Iterable[str], params: Iterable[str]) -> str | None:
        """What is wrong with a query whatever its tables hold, if anything. It is not run."""
        try:
            async with self._child(limits.SQL_SECONDS) as child:
                await _send(child, b"check", dumps([text, list(tables), list(params)]))
                kind, reply = await read_reply(child)
        except ChainstayError as error:
            return error.message
        return loads(reply)[1] if kind == b"error" else None

    async def close(self) -> None:
        await self._pool.close()

    @asynccontextmanager
    async def _child(self, seconds: float) -> AsyncIterator[Process]:
        ended = ChainstayError("sql_error", "DuckDB's process ended without an answer. Check the machine's memory.")
        try:
            async with self._pool.child() as child, asyncio.timeout(seconds):
                try:
                    yield child
                except ChildEndedError:
                    raise (out_of_memory(limits.SQL_MEMORY) if await child.wait() == OUT_OF_MEMORY else ended) from None
        except ChildEndedError:
            raise ended from None
        except TimeoutError:
            message = f"The query was stopped after {seconds:g} s. Check its joins, or set a longer `timeout`."
            raise ChainstayError("timeout", message) from None


def _command() -> list[Any]:
    return [sys.executable, "-P", "-m", "chainstay.clients.sql.child", os.getpid(), limits.SQL_MEMORY]


async def _send(child: Process, kind: bytes, content: bytes) -> None:
    assert child.stdin
    try:
        child.stdin.write(frame(kind, content))
        await child.stdin.drain()
    except (OSError, RuntimeError):  # uvloop raises the second for a closed pipe.
        raise ChildEndedError from None
