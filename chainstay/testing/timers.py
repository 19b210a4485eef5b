"""Tells the test helper when a run has come to rest, and what will wake it."""

from dataclasses import dataclass
from datetime import UTC, datetime

from temporalio.api.enums.v1 import EventType

from chainstay.runs.control import Runs


@dataclass
class Rest:
    at: datetime | None
    """When its next timer fires."""
    waiting: bool
    """It, or a sub-flow, waits for a person or an event."""


async def next_timer(runs: Runs, run_id: str) -> Rest | None:
    """None while the run or one of its sub-flows has work in hand."""
    handle = runs.client.get_workflow_handle(run_id)
    events = (await handle.fetch_history()).events
    found = await handle.describe()
    timers: dict[str, datetime] = {}
    busy = found.close_time is not None or bool(found.raw_description.pending_activities)
    task, signals = False, 0
    for event in events:
        match event.event_type:
            case EventType.EVENT_TYPE_WORKFLOW_TASK_SCHEDULED:
                task = True
            case EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED:
                task = False
            case EventType.EVENT_TYPE_TIMER_STARTED:
                timer = event.timer_started_event_attributes
                timers[timer.timer_id] = event.event_time.ToDatetime(UTC) + timer.start_to_fire_timeout.ToTimedelta()
            case EventType.EVENT_TYPE_TIMER_FIRED:
                del timers[event.timer_fired_event_attributes.timer_id]
            case EventType.EVENT_TYPE_TIMER_CANCELED:
                del timers[event.timer_canceled_event_attributes.timer_id]
            case EventType.EVENT_TYPE_SIGNAL_EXTERNAL_WORKFLOW_EXECUTION_INITIATED:
                signals += 1
            case (
                EventType.EVENT_TYPE_EXTERNAL_WORKFLOW_EXECUTION_SIGNALED
                | EventType.EVENT_TYPE_SIGNAL_EXTERNAL_WORKFLOW_EXECUTION_FAILED
            ):
                signals -= 1
    if busy or task or signals or found.history_length != len(events):
        return None
    record = (await runs.get(run_id).view()).record
    listening = any("event" in (step.progress or ()) for step in record.steps.values())
    rests = [Rest(min(timers.values(), default=None), listening or bool(record.waiting))]
    for child in found.raw_description.pending_children:
        if not child.run_id or (rest := await next_timer(runs, child.workflow_id)) is None:
            return None
        rests.append(rest)
    if (await handle.describe()).history_length != len(events):  # A sub-flow has told it something meanwhile.
        return None
    return Rest(min((each.at for each in rests if each.at), default=None), any(each.waiting for each in rests))
