"""Carries the runs that format 1 left open into new executions under the same ids.

This release cannot replay their histories, and has no need to: a run that starts from the top finds each finished call
in its journal. So the run's timers and waits are stored as the state to start from, and the workflow is reset to its
first task. Unlike terminating it and starting another, a reset keeps its place as someone's child workflow.
"""

import asyncio
import logging
import time
from contextlib import suppress

from temporalio.api.common.v1 import WorkflowExecution as Execution
from temporalio.api.enums.v1 import ResetReapplyExcludeType as Exclude
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionDescription
from temporalio.service import RPCError, RPCStatusCode

from chainstay.clients.temporal import describe_open, open_on
from chainstay.engine.first_state import first_state
from chainstay.engine.retry_plan import carry_on
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.json_values import dumps
from chainstay.protocol import decisions
from chainstay.protocol.decisions import Decision
from chainstay.protocol.messages import FORMAT, Header, Run, resume_key
from chainstay.protocol.record import RUN_MEMO
from chainstay.protocol.state import Notice, Pending, State, StepState, catcher_unit
from chainstay.storage.blobs import STORE_ERRORS
from chainstay.storage.launches import launch_of
from chainstay.upgrade.old_history import OldHistory, read_history
from chainstay.upgrade.pauses import upgrade_pauses

log = logging.getLogger(__name__)
_REASON = "Chainstay was upgraded. The run goes on in a new execution, from its journal."


async def upgrade_open_runs(client: Client, runtime: Runtime, task_queue: str) -> None:
    """Comes before the worker takes any work. Workers that do this at the same time do no harm to each other."""

    async def old_runs() -> list[str]:
        return [found.id async for found in open_on(client, task_queue) if await _old_header(found)]

    try:
        # The pauses come first, so that no run that they held gets going.
        _, run_ids = await asyncio.gather(upgrade_pauses(client), old_runs())
    except RPCError as error:
        if error.status != RPCStatusCode.UNIMPLEMENTED:  # The time-skipping test server has no list.
            log.warning("Runs of an earlier release could not be looked for: %s", error.message)
        return
    for run_id in run_ids:
        try:
            await _upgrade(client, runtime, run_id)
        except (RPCError, ChainstayError, *STORE_ERRORS) as error:
            log.error(
                "The run %s of an earlier release is held until a worker starts that can upgrade it: %s", run_id, error
            )


async def _old_header(found: WorkflowExecution) -> Header | None:
    with suppress(KeyError, *STORE_ERRORS):  # Another codec or key wrote it, so it is not this worker's.
        header = await found.memo_value(RUN_MEMO, None, type_hint=Header)
        return header if header and header.run and header.format < FORMAT else None
    return None


async def _upgrade(client: Client, runtime: Runtime, run_id: str) -> None:
    found = await describe_open(client, run_id)
    header = found and await _old_header(found)
    if not (found and header and header.run):
        return
    if header.run.options.depth and await describe_open(client, found.parent_id or run_id):
        return  # Its parent starts it again.
    old = await read_history(client, found)
    if not (old.first_task or old.continued):
        return
    for child in await _store_states(client, runtime, found, header, old, {}):
        with suppress(RPCError):
            await client.get_workflow_handle(child.id, run_id=child.run_id).terminate(reason=_REASON)
    if old.first_task:
        request = ResetWorkflowExecutionRequest(
            namespace=client.namespace,
            workflow_execution=Execution(workflow_id=found.id, run_id=found.run_id),
            reason=_REASON,
            workflow_task_finish_event_id=old.first_task,
            request_id=found.run_id,
            # An old decision that names no wait would otherwise settle whichever is open now.
            reset_reapply_exclude_types=[
                Exclude.RESET_REAPPLY_EXCLUDE_TYPE_SIGNAL,
                Exclude.RESET_REAPPLY_EXCLUDE_TYPE_UPDATE,
            ],
        )
        await client.workflow_service.reset_workflow_execution(request, retry=True)
        if old.cancelled:
            await client.get_workflow_handle(found.id).cancel()
    log.info("The run %s of an earlier release goes on in a new execution.", run_id)


async def _store_states(
    client: Client,
    runtime: Runtime,
    found: WorkflowExecutionDescription,
    header: Header,
    old: OldHistory,
    decided: dict[str | None, Decision],
) -> list[WorkflowExecutionDescription]:
    """For a run and its sub-flows. Gives the sub-flows, which must end so that they can be started again."""
    assert header.run
    waiting = list(header.record.waiting)
    for written in old.unheard:
        with suppress(ChainstayError):
            wait, decided[wait.id] = decisions.match(written, waiting)
            waiting.remove(wait)
    state = await _state(runtime, header.run, old, decided)
    state.usage = header.record.usage
    await runtime.blobs.create(resume_key(header.run.journal, header.run.generation), dumps(state))
    children = []
    for pending in found.raw_description.pending_children:
        if child := await describe_open(client, pending.workflow_id):
            children.append(child)
            if inner := await _old_header(child):
                children += await _store_states(
                    client, runtime, child, inner, await read_history(client, child), decided
                )
    return children


async def _state(runtime: Runtime, run: Run, old: OldHistory, decided: dict[str | None, Decision]) -> State:
    launch = await launch_of(runtime.blobs, run)
    state = await first_state(runtime, launch.model_copy(update={"run": run}))
    await carry_on(runtime, state)
    state.usage_carried, state.began_on = True, ""
    for step in state.plan:
        state.steps.setdefault(step.id, StepState(usage=old.step_usage.get(step.id, {})))
        delays = {"before": (old.step_began, step.delay_before), "after": (old.step_ended, step.delay_after)}
        for unit in [catcher_unit(caught, step.id) for caught in step.catches] or [step.id]:
            for name, (times, seconds) in delays.items():
                if seconds and step.id in times:
                    state.timers[f"{unit}/{name}"] = old.timers.get(f"{unit}/{name}", times[step.id] + seconds)
    if state.timeout:
        state.timers["/"] = old.timers.get("/", old.began + state.timeout)
    for name, (wait, since) in old.asked.items():
        if wait.run == run.id:
            in_time = wait.deadline is None or time.time() < since + wait.deadline
            decision, shown = decided.get(name) if in_time else None, wait.kind != "login"
            state.pending[name] = Pending(wait=wait, since=since, unit=wait.step, shown=shown, decision=decision)
    # A decision reaches a table's rows one by one, so one that was heard may not have reached them all.
    folder = f"{run.journal}/decisions"
    keys = [f"{folder}/{name}" for name in await runtime.blobs.names(folder)]
    for notice in await runtime.blobs.load_all(keys, Notice.model_validate_json):
        if notice.wait.kind != "login":
            state.pending[notice.wait.id] = Pending(
                wait=notice.wait, since=notice.at, decision=notice.decision, announced=True
            )
    return state
