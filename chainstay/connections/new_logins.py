"""Wakes the runs that wait for a login once there is a new one, so that they need not keep trying.

The worker does this, and not `chainstay login`: logins are kept on the worker's machine, and that command knows
nothing of Temporal.
"""

import asyncio
import logging
import math
import sqlite3
import time
from contextlib import closing, suppress

from temporalio.client import Client

from chainstay.clients.temporal import open_on
from chainstay.connections.pause import wake
from chainstay.protocol.messages import Header
from chainstay.protocol.record import RUN_MEMO
from chainstay.settings import Settings
from chainstay.storage.cipher import LockedError

log = logging.getLogger(__name__)
_LOOK_SECONDS = 0.5
_WAKE_AFTER = (0.0, 5.0, 60.0)
"""More than once, since a run that has only just begun to wait is not yet listed as waiting."""
_AUTHORIZATIONS = """
    SELECT json_extract(text, '$.authorization_id') FROM (SELECT CAST(value AS TEXT) AS text FROM entries)
    WHERE CASE WHEN json_valid(text) THEN json_extract(text, '$.authorization_id') != '' END
"""
"""The MCP SDK gives each login an id, which refreshing its tokens does not change."""


async def watch_logins(client: Client, settings: Settings, task_queue: str, *, catch_up: bool) -> None:
    """Runs until cancelled. With `catch_up`, it allows for logins that were made while no worker was up."""
    known = await asyncio.to_thread(_credentials, settings)
    due = [-math.inf] if catch_up else []
    while True:
        if due and due[0] <= time.monotonic():
            del due[0]
            try:
                await _wake_waiting(client, task_queue)
            except Exception as error:  # The watch must outlast whatever Temporal or a host's codec raises.
                log.debug("The runs that wait for a login could not be woken: %r", error)
                due = due or [time.monotonic() + _WAKE_AFTER[-1]]
        await asyncio.sleep(_LOOK_SECONDS)
        if (found := await asyncio.to_thread(_credentials, settings)) - known:
            known, due = known | found, [time.monotonic() + seconds for seconds in _WAKE_AFTER]


def _credentials(settings: Settings) -> set[str | int]:
    """Something for each login, and for this version of the connections file, since an edit may give a token."""
    found: set[str | int] = set()
    with suppress(OSError):
        found.add(settings.connections.stat().st_mtime_ns)
    logins = (settings.home.expanduser() / "oauth/oauth.sqlite3").absolute()
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"{logins.as_uri()}?mode=ro", uri=True)) as database:
        found.update(name for (name,) in database.execute(_AUTHORIZATIONS))
    return found


async def _wake_waiting(client: Client, task_queue: str) -> None:
    async for found in open_on(client, task_queue):
        with suppress(KeyError, LockedError):  # It is no run, or one with another codec or key.
            header = await found.memo_value(RUN_MEMO, type_hint=Header)
            if header.waits_cut or any(wait.kind == "login" for wait in header.record.waiting):
                await wake(client, found.id)
