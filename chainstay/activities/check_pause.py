"""Asks whether a pause still holds a call."""

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.runtime import current_runtime
from chainstay.protocol import names
from chainstay.protocol.batch import Paused


@activity.defn(name=names.CHECK_PAUSE)
@translates_errors
async def check_pause(paused: Paused) -> bool:
    return await current_runtime.get().pauses.holds(paused.connection, write=paused.write, afresh=True)
