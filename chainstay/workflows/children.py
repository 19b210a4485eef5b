"""Runs another flow as a child workflow."""

from typing import Any

from temporalio import workflow
from temporalio.exceptions import ApplicationError, ChildWorkflowError, WorkflowAlreadyStartedError

from chainstay.protocol.messages import ChildWaits, Outcome
from chainstay.protocol.record import Failure
from chainstay.workflows.run_state import RunState, StoppedError


async def run_child(
    run: RunState, flow: str, child: str, launch: dict[str, Any], title: str, *, stoppable: bool = True
) -> Outcome:
    if stoppable:
        await run.checkpoint()
    run.children[child] = ChildWaits(run=child, waits=[], idle=False)
    try:
        handle = await workflow.start_child_workflow(
            flow,
            args=[None, launch],
            id=child,
            result_type=Outcome,
            static_summary=title,
            task_timeout=workflow.info().task_timeout,
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
        )
        return await run.cancellable(handle)  # type: ignore[no-any-return]
    except WorkflowAlreadyStartedError:
        message = f"The sub-flow {child} of an earlier attempt is still running. Retry once it has ended."
        return Outcome(error=Failure(code="blocked", message=message), wrote=True)
    except ChildWorkflowError as error:
        if isinstance(error.cause, ApplicationError) and error.cause.details:
            return Outcome.model_validate(error.cause.details[0])
        if run.failure:
            raise StoppedError from None
        # It was ended from outside, perhaps in the middle of a write, so no fallback may take over unasked.
        message = f"The sub-flow {child} did not finish: {error.cause}."
        return Outcome(error=Failure(code="outcome_unknown", message=message), wrote=True)
    finally:
        del run.children[child]
