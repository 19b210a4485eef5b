"""Stores an event that came as a Temporal signal, where `wait_for` looks for it."""

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.runtime import current_runtime
from chainstay.protocol import names
from chainstay.protocol.state import Event
from chainstay.storage import events


@activity.defn(name=names.KEEP_EVENT)
@translates_errors
async def keep_event(event: Event) -> None:
    await events.keep(current_runtime.get().blobs, event.journal, event.name, event.value)
