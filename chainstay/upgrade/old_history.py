"""Reads from a format 1 history what its journal does not hold: when timers and waits began, and what was decided."""

from dataclasses import dataclass, field
from typing import Any

from temporalio.api.common.v1 import Memo
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowExecution

from chainstay.protocol.record import RUN_MEMO, STEP_MEMO, Usage, Wait

_UNDER_WAY = ("pending", "running")


@dataclass
class OldHistory:
    """Times are in seconds since the epoch, on Temporal's clock."""

    began: float = 0
    first_task: int | None = None
    """The event at which its first workflow task ended. None if no worker has finished one."""
    continued: bool = False
    cancelled: bool = False
    step_began: dict[str, float] = field(default_factory=dict)
    step_ended: dict[str, float] = field(default_factory=dict)
    step_usage: dict[str, Usage] = field(default_factory=dict)
    timers: dict[str, float] = field(default_factory=dict)
    """The timers that it took over from the execution before."""
    asked: dict[str, tuple[Wait, float]] = field(default_factory=dict)
    unheard: list[Any] = field(default_factory=list)
    """The decisions that came after its last workflow task."""


async def read_history(client: Client, found: WorkflowExecution) -> OldHistory:
    old = OldHistory()
    async for event in client.get_workflow_handle(found.id, run_id=found.run_id).fetch_history_events():
        at = event.event_time.ToMilliseconds() / 1000
        match event.WhichOneof("attributes"):
            case "workflow_execution_started_event_attributes":
                old.began = at
                await _read_start(client, event, old)
            case "workflow_task_completed_event_attributes":
                old.first_task = old.first_task or event.event_id
                old.unheard.clear()
            case "workflow_properties_modified_event_attributes":
                await _read_memo(client, event.workflow_properties_modified_event_attributes.upserted_memo, at, old)
            case "workflow_execution_signaled_event_attributes":
                signal = event.workflow_execution_signaled_event_attributes
                if signal.signal_name == "decide":
                    old.unheard += await client.data_converter.decode(signal.input.payloads)
            case "workflow_execution_cancel_requested_event_attributes":
                old.cancelled = True
    return old


async def _read_start(client: Client, event: HistoryEvent, old: OldHistory) -> None:
    started = event.workflow_execution_started_event_attributes
    old.continued = "chainstay.continued" in started.memo.fields and bool(started.continued_execution_run_id)
    if old.continued:
        state = (await client.data_converter.decode(started.input.payloads))[1]
        old.timers = state["timers"]
        old.asked = {name: (Wait(**each["wait"]), each["since"]) for name, each in state["pending"].items()}
        await _read_memo(client, started.memo, 0, old)  # What happened before this execution is long past.


async def _read_memo(client: Client, memo: Memo, at: float, old: OldHistory) -> None:
    for key, payload in memo.fields.items():
        (value,) = await client.data_converter.decode([payload])
        if key == RUN_MEMO:
            for wait in value["record"]["waiting"]:
                old.asked.setdefault(wait["id"], (Wait(**wait), at))
        elif key.startswith(STEP_MEMO):
            name, status = key.removeprefix(STEP_MEMO), value.get("status", "pending")
            old.step_usage[name] = value.get("usage", {})
            if status != "pending":
                old.step_began.setdefault(name, at)
            if status not in _UNDER_WAY:
                old.step_ended.setdefault(name, at)
