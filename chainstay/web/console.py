"""What every page shares."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

from starlette.requests import HTTPConnection

from chainstay.runs.control import Runs
from chainstay.runs.handle import View
from chainstay.runs.hosts import is_hosted
from chainstay.runs.resumer import Resumer

PATIENCE = 0.12
"""How many seconds a page searches before it shows what it has, with a link that goes on from there."""


@dataclass
class Console:
    runs: Runs
    token: str | None
    """With none, nobody can sign in, and only the public routes work."""
    task_queue: str
    """Where the runs that it starts go."""
    check: Callable[[Path], Awaitable[list[str]]]
    """Gives the problems of a flow's file, as `chainstay check` does."""
    resumer: Resumer | None = None
    """Set if it gives a worker to the runs that `chainstay run` began."""
    temporal_ui: str | None = None
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the server takes no more requests."""
    _turns: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    @asynccontextmanager
    async def changing(self, run_id: str) -> AsyncIterator[View]:
        """Gives the run as it is now, to one request at a time, and afterwards sees that the run has a worker."""
        async with self._turns.setdefault(run_id, asyncio.Lock()):
            view = await self.runs.get(run_id).view()
            if self.resumer and is_hosted(view):
                async with self.resumer.carrying_on(view):
                    yield view
            else:
                yield view


def console_of(request: HTTPConnection) -> Console:
    console: Console = request.app.state.console
    return console
