"""Pausing a connection, for every worker.

A pause is a Temporal schedule that never fires. It needs no worker and lasts through restarts, and unlike a workflow
it is not swept away when someone terminates everything that runs. It goes by the connection's name alone: with the
address too, an edit or another copy of the file would escape it.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from temporalio import activity
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleSpec,
    ScheduleState,
)
from temporalio.service import RPCError, RPCStatusCode

from chainstay.clients.temporal import is_missing
from chainstay.protocol.names import UNPAUSED
from chainstay.protocol.record import PAUSED_MEMO

log = logging.getLogger(__name__)
Pause = Literal["all", "writes"] | None
PAUSE = "chainstay.pause"
_TRUSTED_SECONDS = 1.0
"""How long an answer about a pause stands. It is renewed halfway, so that busy calls never wait for one."""
_LONGEST_ROUND_TRIP = 4.0
"""An answer that was slow stands for that much longer, up to this, since its renewal will be as slow."""
_ASK_TIMEOUT = timedelta(seconds=10)
_STATES: dict[Pause, str] = {"all": "paused", "writes": "paused for writes", None: "no longer paused"}


async def read_pause(client: Client, name: str, limit: timedelta | None = None) -> Pause:
    try:
        found = await client.get_schedule_handle(f"{PAUSE}/{name}").describe(rpc_timeout=limit)
    except RPCError as error:
        # The time-skipping test server has no schedules.
        if is_missing(error) or error.status == RPCStatusCode.UNIMPLEMENTED:
            return None
        raise
    return "writes" if found.schedule.state.note == "writes" else "all"


async def set_pause(client: Client, name: str, pause: Pause) -> Pause:
    """Gives the pause that it replaces."""
    before, handle = await read_pause(client, name), client.get_schedule_handle(f"{PAUSE}/{name}")
    if pause and not before:
        never = ScheduleActionStartWorkflow(PAUSE, id=handle.id, task_queue=PAUSE)
        with suppress(ScheduleAlreadyRunningError):
            await client.create_schedule(
                handle.id, Schedule(never, ScheduleSpec(), state=ScheduleState(note=pause, paused=True))
            )
    elif pause != before:
        await (handle.pause(note=pause) if pause else handle.delete())
    if pause != "all":  # Also if nothing has changed, since the last command may have been cut short.
        await _wake_paused_runs(client)
    return before


async def wake(client: Client, workflow_id: str) -> None:
    """Has a run look again at the pause or the login that it waits for."""
    try:
        await client.get_workflow_handle(workflow_id).signal(UNPAUSED)
    except RPCError as error:
        if not is_missing(error):  # Otherwise it has ended meanwhile.
            raise


async def _wake_paused_runs(client: Client) -> None:
    """A run that the list does not yet show as paused has only just stopped, and soon looks again by itself."""
    async for found in client.list_workflows("ExecutionStatus = 'Running'"):
        if PAUSED_MEMO in found.raw_info.memo.fields:
            await wake(client, found.id)


@dataclass
class _Known:
    """The last answer about one connection."""

    pause: Pause = None
    failure: RPCError | None = None
    asked: float = -math.inf
    answered: float = -math.inf
    round_trip: float = 0.0
    asking: asyncio.Task[None] | None = None


class Pauses:
    """What one worker knows of the pauses, at most a second and two round trips old."""

    def __init__(self) -> None:
        self._known: dict[str, _Known] = {}

    async def holds(self, name: str, *, write: bool, afresh: bool = False) -> bool:
        """Raises `RPCError` while Temporal cannot be asked."""
        known = self._known.get(name) or self._known.setdefault(name, _Known())
        if afresh:
            await self._ask(name, known)
        age = time.monotonic() - known.answered
        if age > _TRUSTED_SECONDS / 2:
            if known.asking is None or known.asking.done():
                known.asking = asyncio.create_task(self._ask(name, known))
            if age > _TRUSTED_SECONDS + known.round_trip:
                await asyncio.shield(known.asking)
        if known.failure:
            raise known.failure.with_traceback(None)
        return known.pause == "all" or (write and known.pause == "writes")

    async def _ask(self, name: str, known: _Known) -> None:
        asked = time.monotonic()
        try:
            answer: tuple[Pause, RPCError | None] = await read_pause(activity.client(), name, _ASK_TIMEOUT), None
        except RPCError as error:
            answer = None, error
        if asked > known.asked:
            if answer[1] and not known.failure:
                log.warning("Calls to %s are held until Temporal says whether it is paused: %s", name, answer[1])
            elif not answer[1] and answer[0] != known.pause:
                log.info("The connection %s is %s.", name, _STATES[answer[0]])
            known.pause, known.failure = answer
            known.asked, known.answered = asked, time.monotonic()
            known.round_trip = min(known.answered - asked, _LONGEST_ROUND_TRIP)
