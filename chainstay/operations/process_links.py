"""What makes several processes one worker: they share each connection's `concurrency`, and its hold after a 429.

The supervisor keeps both. Each process has a socket to it, with one JSON list to a line, so whatever a process holds is
given up when it dies.
"""

import asyncio
import itertools
import json
import socket
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

from chainstay.connections.places import Places
from chainstay.json_values import digest


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, *message: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(f"{json.dumps(message)}\n".encode())

    async def messages(self) -> AsyncIterator[list[Any]]:
        """Until the other process has ended."""
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                yield json.loads(await self._reader.readuntil())
        self._writer.close()


class Hub:
    """The supervisor's end of every link."""

    def __init__(self) -> None:
        self._places = Places()
        self._held_until: dict[str, float] = {}
        self._links: set[Link] = set()

    async def serve(self, link: Link, on_ready: Callable[[str], None]) -> None:
        """Returns once that process has ended. `on_ready` is given the address of its own monitoring port."""
        asked: dict[int, ExitStack] = {}
        self._links.add(link)
        for key, until in self._held_until.items():
            link.send("hold", key, until)
        async for message in link.messages():
            match message:
                case ["ready", address]:
                    on_ready(address)
                case ["ask", number, key, limit]:
                    asked[number] = self._ask(link, number, key, limit)
                case ["leave", number]:
                    asked.pop(number).close()
                case ["hold", key, until]:
                    self._held_until[key] = max(until, self._held_until.get(key, until))
                    for other in self._links - {link}:
                        other.send(*message)
        self._links.remove(link)
        for place in asked.values():
            place.close()

    def _ask(self, link: Link, number: int, key: str, limit: int) -> ExitStack:
        stack = ExitStack()
        place = stack.enter_context(self._places.ask(key, limit))
        place.add_done_callback(lambda _: link.send("granted", number))
        return stack


class Member:
    """One process's end."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[bool]] = {}

    async def listen(self, on_hold: Callable[[str, float], None]) -> None:
        """Returns once the supervisor has ended."""
        async for message in self._link.messages():
            match message:
                case ["granted", number] if number in self._asked:
                    self._asked[number].set_result(True)
                case ["hold", key, until]:
                    on_hold(key, until)

    def ready(self, monitor: str) -> None:
        self._link.send("ready", monitor)

    def hold(self, key: str, until: float) -> None:
        self._link.send("hold", key, until)

    @contextmanager
    def ask(self, key: Hashable, limit: int) -> Iterator["asyncio.Future[bool]"]:
        """As `Places.ask`."""
        number = next(self._numbers)
        self._asked[number] = asyncio.get_running_loop().create_future()
        self._link.send("ask", number, digest(repr(key).encode()), limit)
        try:
            yield self._asked[number]
        finally:
            del self._asked[number]
            self._link.send("leave", number)
