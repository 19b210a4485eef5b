"""Turns what a workflow was started with into its first state."""

from collections.abc import Sequence
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, SearchAttributeKey
from temporalio.exceptions import ApplicationError

from chainstay.protocol import names
from chainstay.protocol.messages import FORMAT, Run, Start, launch_key
from chainstay.protocol.state import State
from chainstay.workflows.outages import Outages
from chainstay.workflows.run_state import start_local

CONTINUED_MEMO = "chainstay.continued"
"""Holds the id of the execution that continued as this one. Only then is a state in the arguments believed."""
_SCHEDULED = SearchAttributeKey.for_datetime("TemporalScheduledStartTime")


async def begin_run(arguments: Sequence[RawValue], outages: Outages) -> State:
    info, converter = workflow.info(), workflow.payload_converter()
    # A workflow retry or cron also sets `continued_run_id`, but passes on the starter's own arguments.
    continued = info.continued_run_id and workflow.memo_value(CONTINUED_MEMO, None) == info.continued_run_id
    if info.attempt > 1:
        message = "A workflow retry policy would repeat the run's writes. Use `chainstay retry` on the first attempt."
        raise ApplicationError(message, type="invalid_input", non_retryable=True)
    try:
        launch: Any
        given, launch = [*converter.from_payloads([each.payload for each in arguments]), None, None][:2]
        if continued and launch.get("format") == FORMAT:
            return State.model_validate(launch)
        if continued:  # By an earlier release. The upgrade has stored what is needed of that state.
            run = Run(**launch["run"])
            launch = {"launch": launch_key(run.journal, run.generation)}
        scheduled = info.typed_search_attributes.get(_SCHEDULED)
        start = Start(
            flow=info.workflow_type,
            input=given,
            launch=launch,
            id=info.workflow_id,
            first_run_id=info.original_execution_run_id or info.run_id,
            started_at=info.workflow_start_time.isoformat(),
            scheduled_at=scheduled and scheduled.isoformat(),
        )
        converter.from_payloads(converter.to_payloads([[[[start]]]]))
    except (RuntimeError, ValueError, KeyError):
        raise ApplicationError(
            "The input is not JSON that can be read.", type="invalid_input", non_retryable=True
        ) from None
    return await outages.outlast(lambda: start_local(names.BEGIN, start, State, "read the flow and plan it"))
