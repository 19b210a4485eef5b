"""Makes sure that the workers of one task queue share a blob store and can read what each other write.

The first worker leaves a probe in its store, and names it in a marker: an open workflow that no worker runs, so that
it lasts while they are all down. Every later worker must find that probe.
"""

import secrets
from contextlib import suppress

from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from chainstay.clients.temporal import describe_open, open_on
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.operations.executions import run_of
from chainstay.protocol.messages import launch_key
from chainstay.protocol.record import Message
from chainstay.storage.blobs import Blobs, MissingBlobError
from chainstay.storage.cipher import LockedError

MARKER = "chainstay.store"
_MOVING = "To leave the old {} behind on purpose, stop those workers and start one with --new-store."


class _Marker(Message):
    """What the marker workflow's memo holds."""

    probes: str
    """A folder with one blob for each key that a worker has written with."""
    location: str


async def check_store(client: Client, runtime: Runtime, task_queue: str, *, new_store: bool = False) -> None:
    """Raises unless this worker may take the queue's work. With `new_store`, its store becomes the queue's."""
    blobs = runtime.blobs
    try:
        marker = await _read(client, task_queue) or await _mark(client, blobs, task_queue)
        probes = await blobs.get_all(await blobs.keys(marker.probes))
    except LockedError:
        problem = (
            f"The other workers of the task queue {task_queue!r} encrypt with a key that this one lacks. "
            f"Add it to CHAINSTAY_ENCRYPTION_KEY. {_MOVING.format('key')}"
        )
    else:
        if probes:
            return await _leave_probe(blobs, marker)
        problem = (
            f"This worker's blob store, {blobs.location}, is not the one that the other workers of the task queue "
            f"{task_queue!r} use, which is {marker.location} where they run. Set CHAINSTAY_BLOBS to a folder or bucket "
            f"that all of them share. {_MOVING.format('store')}"
        )
    if not new_store:
        raise ChainstayError("invalid_input", problem)
    await _refuse_to_strand(client, blobs, task_queue)
    await _mark(client, blobs, task_queue, WorkflowIDConflictPolicy.TERMINATE_EXISTING)
    return None


async def _read(client: Client, task_queue: str) -> _Marker | None:
    found = await describe_open(client, f"{MARKER}/{task_queue}")
    return await found.memo_value(MARKER, type_hint=_Marker) if found else None


async def _mark(
    client: Client, blobs: Blobs, task_queue: str, conflict: WorkflowIDConflictPolicy = WorkflowIDConflictPolicy.FAIL
) -> _Marker:
    """Gives the marker in force, which is another worker's if that one was quicker."""
    marker = _Marker(probes=f"queues/{secrets.token_hex(16)}", location=blobs.location)
    await _leave_probe(blobs, marker)
    with suppress(WorkflowAlreadyStartedError):
        await client.start_workflow(
            MARKER, id=f"{MARKER}/{task_queue}", task_queue=MARKER, memo={MARKER: marker}, id_conflict_policy=conflict
        )
    return await _read(client, task_queue) or marker


async def _leave_probe(blobs: Blobs, marker: _Marker) -> None:
    key = f"{marker.probes}/{blobs.cipher.fingerprint}"
    try:
        await blobs.put(key, b"probe")
    except MissingBlobError:
        message = f"The bucket of the blob store {blobs.location} does not exist. Create it, or set CHAINSTAY_BLOBS."
        raise ChainstayError("invalid_input", message) from None
    if await blobs.create(key, b"probe"):
        raise ChainstayError(
            "invalid_input",
            f"The blob store {blobs.location} ignores conditional writes (If-None-Match), so `once` could repeat a "
            "write. Use a store that honours them.",
        )


async def _refuse_to_strand(client: Client, blobs: Blobs, task_queue: str) -> None:
    async for found in open_on(client, task_queue):
        try:
            if run := await run_of(found):
                await blobs.get(launch_key(run.journal, run.generation))
        except (MissingBlobError, LockedError):
            raise ChainstayError(
                "invalid_input",
                f"The run {found.id} is still open, and its data cannot be read from {blobs.location}. Let it end on "
                "the old workers, copy the old store here, or give it up with `temporal workflow terminate`.",
            ) from None
