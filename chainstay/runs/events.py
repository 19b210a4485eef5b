"""Delivers an event: it is stored first, and the run is then woken to look for it. Neither needs a worker."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from temporalio.service import RPCError

from chainstay.clients.temporal import is_missing
from chainstay.engine import callbacks
from chainstay.errors import ChainstayError
from chainstay.protocol import names
from chainstay.runs.control import Runs
from chainstay.runs.handle import View
from chainstay.storage import events, once_keys
from chainstay.storage.launches import find_launch


class UnknownCallbackError(ChainstayError):
    """The address is not one that a run has given out."""

    def __init__(self) -> None:
        super().__init__("invalid_input", "No run has this callback address.")


class RunEndedError(ChainstayError):
    """Nothing will ever look for the event."""

    def __init__(self) -> None:
        super().__init__("invalid_input", "The run has ended and takes no more events, so nothing changed.")


async def send_event(runs: Runs, run_id: str, event: str, value: Any = None) -> bool:
    """Says whether the event is new. A run that failed or was cancelled keeps it for a retry."""
    view = await runs.get(run_id).view()
    if view.run is None and not view.ended:  # No worker has begun it, so it has no journal yet.
        events.check_size(value)
        signal = {"event": events.checked_name(event), "value": value}
        await runs.client.get_workflow_handle(run_id).signal(names.EVENT, signal)
        return True
    if view.run is None:
        raise RunEndedError
    outermost = await _outermost(runs, view.run.root) if view.run.options.depth else view
    return await _deliver(runs, outermost, view.run.journal, event, value)


@dataclass
class Callback:
    """Where a `run.callback_url` leads."""

    runs: Runs
    outermost: View
    journal: str
    """The journal of the run that gave the address out, which may be a sub-flow."""

    async def deliver(self, event: str, value: Any = None) -> bool:
        """As `send_event`."""
        return await _deliver(self.runs, self.outermost, self.journal, event, value)


async def deliver_callback(runs: Runs, token: str, event: str, value: Any = None) -> bool:
    return await (await find_callback(runs, token)).deliver(event, value)


async def find_callback(runs: Runs, token: str) -> Callback:
    """`token` is what the address ends in."""
    blobs = runs.runtime.blobs
    if (journal := await callbacks.journal_of(blobs, token)) is None:
        raise UnknownCallbackError
    root = "/".join(journal.split("/")[:3])
    if journal.startswith(f"{once_keys.JOBS}/"):  # It is that of whichever run has the `once` key now.
        owner: list[str] | None = await blobs.load_if_there("/".join([*journal.split("/")[:2], once_keys.OWNER]))
        root = owner[1] if owner else root
    return Callback(runs, await _outermost(runs, root), journal)


async def _outermost(runs: Runs, root: str) -> View:
    launch = await find_launch(runs.runtime.blobs, root)
    with suppress(ChainstayError):  # Temporal has deleted it.
        if launch and (view := await runs.get(launch.run.id).view()).run and view.run.root == root:
            return view
    raise RunEndedError


async def _deliver(runs: Runs, outermost: View, journal: str, event: str, value: Any) -> bool:
    record, blobs = outermost.record, runs.runtime.blobs
    retriable = any(step.error or (step.rows and step.rows.failed) for step in record.steps.values())
    if outermost.run is None or (record.status == "completed" and not retriable):
        if await events.is_kept(blobs, journal, event):  # A sender that missed the first answer should stop.
            return False
        raise RunEndedError
    is_new = await events.keep(blobs, journal, event, value)
    # Also for a repeated event, since whoever stored it may not have got this far.
    if await events.is_listening(blobs, outermost.run.root):
        try:
            await runs.client.get_workflow_handle(record.id).signal(names.EVENT_CAME)
        except RPCError as error:
            if not is_missing(error):  # A retry looks for itself.
                raise
    return is_new
