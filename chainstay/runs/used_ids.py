"""An id names one run. What is asked for under a used id must be what that run was started with."""

import asyncio
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

from temporalio.client import Client

from chainstay.engine.launches import checked_input, split_rows
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.json_values import MISSING, dumps
from chainstay.protocol.messages import Run
from chainstay.storage.blobs import run_folder
from chainstay.storage.journal import generation_of
from chainstay.storage.launches import find_launch
from chainstay.storage.namespace_marker import marker_name


class UsedIdError(ChainstayError):
    """The id belongs to an earlier run, which cannot stand for the one that was asked for."""

    def __init__(self, message: str) -> None:
        super().__init__("invalid_input", message)


async def refuse_if_forgotten(client: Client, runtime: Runtime, run_id: str) -> None:
    """Temporal has no such run. If the store has its calls, it did run, and Temporal has since deleted it."""
    folder = run_folder(run_id)
    for token in await runtime.blobs.names(folder):
        names = await runtime.blobs.names(f"{folder}/{token}")
        if await marker_name(client) in names and any(generation_of(name) is not None for name in names):
            raise UsedIdError(
                f"The id {run_id} belongs to a run that Temporal no longer retains, so no other was started. Choose "
                "another id, or free this one with `chainstay prune`.",
            )


async def refuse_if_different(runtime: Runtime, run: Run, given: Any, rows: Iterable[Any] | None) -> None:
    """Raises if the rows or input differ from the old run's, whose result would pass for the new one's.

    Left out, they match.
    """
    launch = await find_launch(runtime.blobs, run.journal)
    if launch is None or not (given or rows is not None):
        return
    flow, values = (await runtime.definitions.of(launch.run)).flow, runtime.values(run)
    if rows is None:
        given, rows = split_rows(flow, given)
    old_rows = await values.unpack(launch.rows) if launch.rows else ()
    if rows is not None and await asyncio.to_thread(_differ, rows, old_rows):
        what = "other rows"
    elif given and checked_input(flow, given, has_rows=True) != await values.unpack(launch.input):
        what = "another input"
    else:
        return
    raise UsedIdError(f"The id {run.id} belongs to a run with {what}, so nothing was started. Choose another.")


def _differ(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return any(MISSING in (a, b) or dumps(a) != dumps(b) for a, b in zip_longest(first, second, fillvalue=MISSING))
