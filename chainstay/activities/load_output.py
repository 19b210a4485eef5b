"""Fetches an output that was too large to be a workflow's result, for the user's workflow that started the run."""

from typing import Any

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.runtime import current_runtime
from chainstay.errors import ChainstayError
from chainstay.protocol.messages import Header
from chainstay.protocol.names import LOAD_OUTPUT
from chainstay.protocol.record import RUN_MEMO


@activity.defn(name=LOAD_OUTPUT)
@translates_errors
async def load_output(run_id: str) -> Any:
    """It takes a run's id and not a key, so that it can read no other blob."""
    found = await activity.client().get_workflow_handle(run_id).describe()
    header = await found.memo_value(RUN_MEMO, None, type_hint=Header)
    if not (header and header.run and header.output):
        raise ChainstayError("invalid_input", f"The run {run_id} has no output.")
    return await current_runtime.get().values(header.run).unpack(header.output)
