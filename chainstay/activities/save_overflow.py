"""Stores what a run's memo has no room for."""

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.runtime import current_runtime
from chainstay.json_values import digest, dumps
from chainstay.protocol import names
from chainstay.protocol.state import OverflowToSave


@activity.defn(name=names.SAVE_OVERFLOW)
@translates_errors
async def save_overflow(message: OverflowToSave) -> str:
    content = dumps(message.overflow.model_dump(exclude_defaults=True))
    key = f"{message.run.journal}/overflow/{digest(content)}"
    await current_runtime.get().blobs.put(key, content)
    return key
