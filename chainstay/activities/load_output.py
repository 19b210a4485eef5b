"""Fetches an output that was too large to be a workflow's result, for the user's workflow that started the run."""

from typing import Any

from temporalio import activity

from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.protocol.messages import Header
from chainstay.protocol.record import RUN_MEMO


async def load_output(runtime: Runtime, run_id: str) -> Any:
    """It takes a run's id and not a key, so that it can read no other blob."""
    found = await activity.client().get_workflow_handle(run_id).describe()
    header = await found.memo_value(RUN_MEMO, None, type_hint=Header)
    if not (header and header.run and header.output):
        raise ChainstayError("invalid_input", f"The run {run_id} has no output.")
    return await runtime.values(header.run).unpack(header.output)
