"""Stores a sub-flow's state, so that its parent can continue as new and then start it again."""

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.runtime import current_runtime
from chainstay.json_values import dumps
from chainstay.protocol import names
from chainstay.protocol.messages import resume_key
from chainstay.protocol.state import State


@activity.defn(name=names.SUSPEND_RUN)
@translates_errors
async def suspend_run(state: State) -> None:
    await current_runtime.get().blobs.put(resume_key(state.run.journal, state.run.generation), dumps(state))
