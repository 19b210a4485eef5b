"""What every worker obeys for one connection: its pause and its rate."""

import asyncio
import time
from typing import Literal

from temporalio import activity
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from chainstay.activities.call import Link

Pause = Literal["all", "writes"] | None
_PAUSE_SECONDS = 1.0
"""How long an answer about a pause is trusted."""


def pause_id(key: str) -> str:
    return f"chainstay.pause/{key}"


async def read_pause(client: Client, key: str) -> Pause:
    """A pause is an open workflow that no worker runs, so it needs none and lasts through restarts."""
    try:
        marker = await client.get_workflow_handle(pause_id(key)).describe()
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            return None
        raise
    if marker.status != WorkflowExecutionStatus.RUNNING:
        return None
    return "writes" if marker.workflow_type == "chainstay.pause_writes" else "all"


class Controls:
    def __init__(self) -> None:
        self._pauses: dict[str, tuple[float, asyncio.Task[list[Pause]]]] = {}
        self._held_until: dict[str, float] = {}

    async def paused(self, link: Link, *, write: bool) -> bool:
        """While Temporal cannot be asked, calls are held."""
        asked, answer = self._pauses.get(link.key, (0.0, None))
        if answer is None or (answer.done() and time.monotonic() - asked > _PAUSE_SECONDS):
            answer = asyncio.create_task(self._ask(link))
            self._pauses[link.key] = (time.monotonic(), answer)
        pauses = answer.result() if answer.done() else await asyncio.shield(answer)
        return "all" in pauses or (write and "writes" in pauses)

    async def turn(self, link: Link) -> float:
        """0 if a call may go now; otherwise how long to wait before asking again."""
        return max(0.0, self._held_until.get(link.key, 0) - time.monotonic())

    async def slow_down(self, link: Link, seconds: float) -> None:
        """The server answered 429."""
        self._held_until[link.key] = max(self._held_until.get(link.key, 0), time.monotonic() + seconds)

    async def _ask(self, link: Link) -> list[Pause]:
        try:
            return await asyncio.gather(*(read_pause(activity.client(), key) for key in (link.key, link.name)))
        except RPCError:
            return ["all"]
