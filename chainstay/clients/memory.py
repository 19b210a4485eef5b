"""A worker's budgets for large values. Those that do not fit wait their turn, and are worked on in a thread.

Whatever takes a share does so as a `Holder`: an activity for the values that it loads, and a call for its answer.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from chainstay.limits import MB

T = TypeVar("T")
LARGE_BYTES = MB // 4
"""Anything smaller is parsed in a few milliseconds, and never waits."""
_BYTES_PER_ITEM = 60
_CHECK_SECONDS = 0.05


def weight_of(content: bytes | bytearray) -> int:
    """Roughly the memory that JSON takes while it is parsed and stored. Small objects weigh far more than text."""
    return 3 * len(content) + _BYTES_PER_ITEM * (content.count(b",") + content.count(b"{"))


class Budget:
    """Lets holders through in the order in which they came. The first passes whatever its size."""

    def __init__(self, size: int, lease: float) -> None:
        """A share counts for `lease` seconds, so that a slow holder does not stop the others for long."""
        self.size = size
        self.shares: dict[Holder, int] = {}
        self._lease = lease

    def has_room_for(self, holder: "Holder") -> bool:
        ahead, lapsed = 0, time.monotonic() - self._lease
        for other, share in self.shares.items():
            if other is holder or ahead > self.size:
                break
            ahead += share if other.served_at > lapsed else 0
        return not ahead or ahead + self.shares[holder] <= self.size


class Memory:
    """One worker's budgets. Each holder takes them in this order, so no two wait for each other."""

    def __init__(self, on_wait: Callable[[object], None]) -> None:
        self.on_wait = on_wait
        self.loaded = Budget(256 * MB, lease=5)
        self.received = Budget(64 * MB, lease=10)
        self.parsed = Budget(256 * MB, lease=30)
        self._computing = asyncio.Lock()

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        """A parser keeps the interpreter's lock even in a thread. So one runs at a time, and then the loop has a go."""
        async with self._computing:
            began = time.monotonic()
            result = await asyncio.to_thread(function, *arguments)
            await asyncio.sleep((time.monotonic() - began) / 10)
            return result


class Holder:
    """One activity's or call's shares of the memory budgets. They are given back when its `with` block ends."""

    def __init__(self, memory: Memory, *, is_call: bool = False, patience: float = math.inf) -> None:
        """After `patience` seconds it goes over a budget rather than wait on."""
        self._is_call = is_call
        self._memory = memory
        self._patience = patience
        self._budgets: list[Budget] = []
        self._ended = False
        self.deadline: asyncio.Timeout | None = None
        """The timeout of its call, which is suspended while the answer waits for memory or is parsed."""
        self.served_at = 0.0

    def __enter__(self) -> Self:
        self._token = holder.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        holder.reset(self._token)
        self._ended = True
        for budget in self._budgets:
            del budget.shares[self]

    @property
    def has_large_answer(self) -> bool:
        return self in self._memory.parsed.shares

    async def load(self, weight: int) -> None:
        await self._take(self._memory.loaded, weight + self._memory.loaded.shares.get(self, 0))

    async def receive(self, size: int) -> None:
        """`size` bytes of a read's answer have come. While this waits, the rest stays with the server."""
        if size > LARGE_BYTES and not self.has_large_answer:
            await self._take(self._memory.received, size)

    async def parse(self, content: bytes | bytearray) -> None:
        """An activity takes no share for this, since its own calls would wait behind it."""
        if self._is_call and not self.has_large_answer:
            await self._take(self._memory.parsed, weight_of(content))

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        with self._deadline_stopped():
            return await self._memory.compute(function, *arguments)

    async def _take(self, budget: Budget, share: int) -> None:
        if self._ended:
            return
        if budget not in self._budgets:
            self._budgets.append(budget)
            self.served_at = time.monotonic()
        budget.shares[self] = share
        if not budget.has_room_for(self):
            await self._wait(budget)

    async def _wait(self, budget: Budget) -> None:
        self.served_at, latest = math.inf, time.monotonic() + self._patience
        try:
            with self._deadline_stopped():
                while not (self._ended or budget.has_room_for(self) or time.monotonic() > latest):
                    self._memory.on_wait(self)
                    await asyncio.sleep(_CHECK_SECONDS)
        finally:
            self.served_at = time.monotonic()

    @contextmanager
    def _deadline_stopped(self) -> Iterator[None]:
        loop, deadline = asyncio.get_running_loop(), self.deadline
        began, due = loop.time(), deadline.when() if deadline and not deadline.expired() else None
        if deadline and due:
            deadline.reschedule(None)
        try:
            yield
        finally:
            if deadline and due and deadline is self.deadline:
                deadline.reschedule(due + loop.time() - began)


holder: ContextVar[Holder | None] = ContextVar("holder", default=None)


async def parsed(content: bytes | bytearray, parse: Callable[[], T]) -> T:
    """What `parse` makes of an answer, once there is room for it."""
    if len(content) <= LARGE_BYTES or (present := holder.get()) is None:
        return parse()
    await present.parse(content)
    return await present.compute(parse)


async def loaded(weight: int, load: Callable[[], T]) -> T:
    """What `load` reads from the store, once there is room for it."""
    if not weight or (present := holder.get()) is None:
        return await asyncio.to_thread(load)
    await present.load(weight)
    return await present.compute(load)


async def compute(function: Callable[..., T], *arguments: Any) -> T:
    """For work that grows with a call's answer. It leaves the event loop if that is large."""
    if (present := holder.get()) and present.has_large_answer:
        return await present.compute(function, *arguments)
    return function(*arguments)


async def at_once(function: Callable[..., T], *arguments: Any) -> T:
    """Takes the place of `asyncio.to_thread` for work that is shorter than the way to a thread."""
    return function(*arguments)
