"""Starts for real what a dry run has shown."""

import asyncio

from chainstay.engine.definitions import definition_content
from chainstay.errors import ChainstayError
from chainstay.json_values import digest
from chainstay.protocol.messages import Run
from chainstay.runs.control import Runs, new_run_id
from chainstay.runs.handle import RunHandle
from chainstay.storage.launches import launch_of


def real_id(dry: Run) -> str:
    """A dry run leads to one real run, however often that is asked for."""
    return new_run_id(dry.flow, dry.journal)


async def start_for_real(runs: Runs, dry: Run, task_queue: str) -> RunHandle:
    """Starts the real run with the dry run's input and rows. Raises if the flow has changed since the dry run."""
    if await (handle := runs.get(real_id(dry))).exists():
        return handle
    catalog, values, launch = runs.runtime.catalog, runs.runtime.values(dry), await launch_of(runs.runtime.blobs, dry)
    flow = await asyncio.to_thread(catalog.named, dry.flow)
    content = await asyncio.to_thread(lambda: definition_content(catalog.with_sub_flows(flow)))
    if not dry.definition.endswith(digest(content)):
        message = f"The flow {dry.flow} is not as it was in this dry run, so nothing was started. Make a new dry run."
        raise ChainstayError("invalid_input", message)
    # As an iterator they are stored afresh, and so outlast the dry run.
    rows = iter(await values.unpack(launch.rows)) if launch.rows else None
    return await runs.start(flow, await values.unpack(launch.input), rows=rows, id=handle.id, task_queue=task_queue)
