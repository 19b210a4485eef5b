"""Starts `on_failure` for runs that Temporal has terminated or timed out, whose own code never hears of their end.

Every worker looks for them in Temporal's list. An alert's id names the execution, so only one worker starts it.
"""

import asyncio
import json
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime

from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus, WorkflowHistoryEventFilterType
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from chainstay.clients.temporal import describe
from chainstay.clients.workflow_ids import is_sub_flow
from chainstay.engine.alerts import alert_id, has_alerts, prepare_alert
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.json_values import digest, dumps
from chainstay.protocol.messages import Header
from chainstay.protocol.record import RUN_MEMO, Failure
from chainstay.protocol.state import Alert
from chainstay.storage.cipher import LockedError
from chainstay.storage.namespace_marker import marker_name

log = logging.getLogger(__name__)
LOOK_SECONDS = 10.0
_OVERLAP = 300.0
"""Each look reaches this far back into the last, since the list lags and clocks differ."""
_ALERT_MEMO = "chainstay.alert"


def answers_for_itself(found: WorkflowExecution) -> bool:
    """A sub-flow's failure is its parent's to tell, and an alert's starts no other."""
    return not (is_sub_flow(found) or _ALERT_MEMO in found.raw_info.memo.fields)


async def watch_terminations(client: Client, runtime: Runtime, task_queue: str) -> None:
    """Runs until cancelled."""
    handled: set[str] = set()
    failing = False
    while True:
        try:
            if await asyncio.to_thread(has_alerts, runtime.catalog):
                handled = await _look(client, runtime, task_queue, handled)
            failing = False
        except Exception as error:  # The watch must outlast whatever Temporal, the store or a host's codec raises.
            if isinstance(error, RPCError) and error.status == RPCStatusCode.UNIMPLEMENTED:
                return  # The time-skipping test server has no list.
            if not failing:
                log.warning("Alerts for terminated runs are delayed: %s", error)
            failing = True
        await asyncio.sleep(LOOK_SECONDS)


async def _look(client: Client, runtime: Runtime, task_queue: str, handled: set[str]) -> set[str]:
    """Gives the executions that it saw. The store keeps how far it came, for what ends while no worker is up."""
    key, now = f"alerts/{digest(dumps([await marker_name(client), task_queue]))}", time.time()
    last: float | None = await runtime.blobs.load_if_there(key)
    since = datetime.fromtimestamp((last or now) - _OVERLAP, UTC).isoformat()
    ended = "(ExecutionStatus = 'Terminated' OR ExecutionStatus = 'TimedOut')"
    query = f"{ended} AND TaskQueue = {json.dumps(task_queue, ensure_ascii=False)} AND CloseTime > '{since}'"
    seen = set()
    async for found in client.list_workflows(query):
        if found.run_id not in handled and (about := await _to_tell(client, runtime, found)):
            await _start(client, runtime, about, found)
        seen.add(found.run_id)
    if last is None or now - last > _OVERLAP:
        await runtime.blobs.put(key, dumps(now))
    return seen


async def _to_tell(client: Client, runtime: Runtime, listed: WorkflowExecution) -> Alert | None:
    found, latest = await describe(client, listed.id, listed.run_id), await describe(client, listed.id)
    if not (found and latest and answers_for_itself(found)):
        return None
    if latest.run_id != found.run_id and latest.raw_info.first_run_id == found.raw_info.first_run_id:
        return None  # A reset terminates an execution too, and the run goes on in the next.
    try:
        header = await found.memo_value(RUN_MEMO, None, type_hint=Header)
    except (KeyError, LockedError):  # Another codec or key wrote it, so it is another worker's.
        return None
    run = header.run if header else None
    is_a_run = header is not None or await asyncio.to_thread(runtime.catalog.has, found.workflow_type)
    if not is_a_run or (run and (run.options.depth or run.options.dry_run)):
        return None
    about = Alert(
        id=found.id,
        flow=found.workflow_type,
        first_run_id=found.run_id,
        run=run,
        status="failed" if found.status == WorkflowExecutionStatus.TIMED_OUT else "cancelled",
        error=Failure(code="cancelled", message=f"The run was ended from outside: {await _how(client, found)}."),
        failed_rows=0,
    )
    own = await describe(client, alert_id(about))  # It may have been telling of its own failure just then.
    return None if own and own.parent_run_id == found.run_id else about


async def _how(client: Client, found: WorkflowExecution) -> str:
    if found.status == WorkflowExecutionStatus.TIMED_OUT:
        return "timed out"
    handle = client.get_workflow_handle(found.id, run_id=found.run_id)
    history = await handle.fetch_history(event_filter_type=WorkflowHistoryEventFilterType.CLOSE_EVENT)
    reason = history.events[-1].workflow_execution_terminated_event_attributes.reason
    return f"terminated ({reason})" if reason else "terminated"


async def _start(client: Client, runtime: Runtime, about: Alert, found: WorkflowExecution) -> None:
    name = alert_id(about, f"-{found.run_id[-12:]}")
    if await describe(client, name):
        return
    try:
        alert = await prepare_alert(runtime, about, name)
    except ChainstayError as error:
        log.error("The `on_failure` flow could not tell anyone of %s: %s", about.id, error.message)
        return
    if alert:
        with suppress(WorkflowAlreadyStartedError):
            await client.start_workflow(
                alert["flow"],
                args=[None, alert["launch"]],
                id=name,
                task_queue=found.task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                memo={_ALERT_MEMO: about.id},
            )
