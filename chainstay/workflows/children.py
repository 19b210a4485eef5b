"""Runs another flow as a child workflow."""

import asyncio
from contextlib import suppress
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ApplicationError, ChildWorkflowError, FailureError, WorkflowAlreadyStartedError

from chainstay.protocol import names
from chainstay.protocol.batch import Job, Outcome
from chainstay.protocol.record import Failure
from chainstay.protocol.state import Child
from chainstay.walk.flow_run import StoppedError
from chainstay.walk.units import Unit
from chainstay.workflows.outages import failure_of
from chainstay.workflows.run_state import RunState, as_summary

ChildHandle = workflow.ChildWorkflowHandle[Any, Outcome]
_STILL_RUNNING = "A sub-flow of an earlier attempt was still running, and is carried on once its calls have ended."


async def run_flow(run: RunState, unit: Unit, job: Job) -> Outcome:
    summary = (unit.summary or unit.step.summary) + f", row {unit.row}" * bool(unit.row)
    outcome = await _until_ended(run, unit.step.id, job.data, summary, unit.row)
    run.state.session_worker = run.state.session_worker or outcome.session_worker
    run.state.witness = outcome.witness or run.state.witness
    run.spend(unit.step.id, outcome.usage)
    if outcome.error and outcome.error.code == "storage":  # No fallback may write while the store cannot be trusted.
        run.stop(outcome.error.model_copy(update={"step": unit.step.id}))
        raise StoppedError
    return outcome


async def _until_ended(run: RunState, step: str, job: dict[str, Any], summary: str, row: int | None) -> Outcome:
    """A sub-flow that was suspended is started again by the parent's next execution."""
    name, pause = job["id"], 0.5
    while True:
        await run.checkpoint()
        child = run.state.children.setdefault(name, Child(run=name, row=row))
        try:
            outcome = await run_child(run, job["flow"], name, job["launch"], summary, child)
        except WorkflowAlreadyStartedError:
            # A reset leaves it running. It may wait for a person, who would hear of that only through this run.
            run.note(step, _STILL_RUNNING)
            await _suspend(name)
            await run.pause(pause := min(2 * pause, 60))
            continue
        finally:
            run.spend(step, child.usage)
            child.usage = {}
        if not outcome.suspended:
            del run.state.children[name]
            return outcome


async def run_child(
    run: RunState, flow: str, name: str, launch: dict[str, Any], summary: str, child: Child | None = None
) -> Outcome:
    run.running_children[name] = False
    events, passing = run.events_come, None
    try:
        handle = await start_child(flow, name, launch, summary)
        passing = asyncio.create_task(_pass_on_events(run, handle, events))
        run.running_children[name] = child is not None
        for decision in child.decisions[:] if child else ():
            with suppress(FailureError):
                await handle.signal("decide", decision)
        return await run.cancellable(handle)
    except ChildWorkflowError as error:
        if (
            isinstance(error.cause, ApplicationError)
            and error.cause.details
            and isinstance(error.cause.details[0], dict)
        ):
            return Outcome.model_validate(error.cause.details[0])
        if run.failure:
            raise StoppedError from None
        if isinstance(error.cause, ApplicationError):  # It failed before its first step.
            return Outcome(error=failure_of(error.cause))
        # It was ended from outside, perhaps in the middle of a write, so no fallback may take over unasked.
        message = f"The sub-flow {name} did not finish: {error.cause}."
        return Outcome(error=Failure(code="outcome_unknown", message=message), wrote=True)
    finally:
        del run.running_children[name]
        if passing:
            passing.cancel()


async def start_child(flow: str, name: str, launch: dict[str, Any], summary: str) -> ChildHandle:
    return await workflow.start_child_workflow(
        flow,
        args=[None, launch],
        id=name,
        result_type=Outcome,
        static_summary=as_summary(summary),
        task_timeout=workflow.info().task_timeout,
        parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
    )


async def _pass_on_events(run: RunState, child: ChildHandle, seen: int) -> None:
    while True:
        await workflow.wait_condition(lambda: run.events_come != seen)  # noqa: B023
        seen = run.events_come
        with suppress(FailureError):  # It has ended.
            await asyncio.shield(child.signal(names.EVENT_CAME))


async def suspend_children(run: RunState) -> None:
    """A child cannot outlive its parent's execution. So each stores its state and ends, to be started again."""
    for name in [name for name, can_be_asked in run.running_children.items() if can_be_asked]:
        if name in run.running_children:
            run.running_children[name] = False
            await _suspend(name)


async def _suspend(name: str) -> None:
    with suppress(FailureError):  # It has ended by itself.
        await workflow.get_external_workflow_handle(name).signal(names.SUSPEND)
