"""What every worker obeys for one connection: its pause and its rate."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from temporalio import activity
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode

from chainstay.connections.rate_limit import RateLimitShare
from chainstay.engine.call import ResolvedConnection

Pause = Literal["all", "writes"] | None
_PAUSE = "chainstay.pause"
_PAUSE_WRITES = "chainstay.pause_writes"
_TRUSTED_SECONDS = 1.0
"""How long an answer about a pause stands. It is renewed halfway, so that busy calls never wait for one."""
_AT_ONCE = 0.001


async def read_pause(client: Client, name: str) -> Pause:
    """A pause is an open workflow that no worker runs, so it needs none and lasts through restarts.

    It goes by the connection's name alone. With the address too, an edit or another copy of the file would escape it.
    """
    try:
        marker = await client.get_workflow_handle(f"{_PAUSE}/{name}").describe()
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            return None
        raise
    if marker.status != WorkflowExecutionStatus.RUNNING:
        return None
    return "writes" if marker.workflow_type == _PAUSE_WRITES else "all"


async def set_pause(client: Client, name: str, pause: Pause) -> Pause:
    """Gives the pause that it replaces."""
    before = await read_pause(client, name)
    if pause and pause != before:
        await client.start_workflow(
            _PAUSE_WRITES if pause == "writes" else _PAUSE,
            id=f"{_PAUSE}/{name}",
            task_queue=_PAUSE,
            id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
        )
    elif before and not pause:
        await client.get_workflow_handle(f"{_PAUSE}/{name}").terminate(reason="unpause")
    return before


@dataclass
class _Known:
    pause: Pause = None
    at: float = -math.inf
    asking: asyncio.Task[None] | None = None


class Controls:
    def __init__(self) -> None:
        self.join_limiters: Callable[[], Awaitable[Client]] | None = None
        """Has this worker help to run the limiters, and gives the client that reaches them."""
        self._pauses: dict[str, _Known] = {}
        self._held_until: dict[str, float] = {}
        self._budgets: dict[tuple[str, float, int], RateLimitShare] = {}

    async def paused(self, link: ResolvedConnection, *, write: bool) -> bool:
        known = self._pauses.get(link.name) or self._pauses.setdefault(link.name, _Known())
        age = time.monotonic() - known.at
        if age > _TRUSTED_SECONDS / 2:
            if known.asking is None or known.asking.done():
                known.asking = asyncio.create_task(self._ask(link.name, known))
            if age > _TRUSTED_SECONDS:
                await asyncio.shield(known.asking)
        return known.pause == "all" or (write and known.pause == "writes")

    async def turn(self, link: ResolvedConnection) -> float:
        """0 if a call may be fenced now; otherwise how long to wait before asking again."""
        if held := self._held(link):
            return held
        return 0 if not link.spec.rate_limit or await (await self._budget(link)).reserve() else _AT_ONCE

    async def depart(self, link: ResolvedConnection) -> bool:
        """The last wait before sending, which spreads out calls that one fence let go together."""
        on_time = not link.spec.rate_limit or await (await self._budget(link)).depart()
        return on_time and not self._held(link)

    async def slow_down(self, link: ResolvedConnection, seconds: float) -> None:
        """The server answered 429."""
        self._held_until[link.key] = time.monotonic() + max(self._held(link), seconds)
        if link.spec.rate_limit:
            await (await self._budget(link)).hold(seconds)

    async def close(self) -> None:
        budgets, self._budgets = self._budgets, {}
        self._pauses.clear()
        for budget in budgets.values():
            await budget.close()

    def _held(self, link: ResolvedConnection) -> float:
        return max(0.0, self._held_until.get(link.key, 0) - time.monotonic())

    async def _budget(self, link: ResolvedConnection) -> RateLimitShare:
        limit = link.spec.rate_limit
        assert limit and self.join_limiters
        name = (link.key, limit.per_second, limit.burst)
        if name not in self._budgets:
            self._budgets.setdefault(name, RateLimitShare(await self.join_limiters(), link.key, limit))
        return self._budgets[name]

    async def _ask(self, name: str, known: _Known) -> None:
        asked = time.monotonic()
        try:
            known.pause = await read_pause(activity.client(), name)
        except RPCError:
            known.pause = "all"  # While Temporal cannot be asked, calls are held.
        known.at = asked
