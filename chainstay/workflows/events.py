"""Takes an event that comes as a Temporal signal."""

from typing import Any

from temporalio import workflow
from temporalio.exceptions import FailureError

from chainstay.protocol import names
from chainstay.protocol.state import Event
from chainstay.workflows.run_state import RunState, start_local


async def keep_event(run: RunState, name: Any, value: Any) -> None:
    """A signal has no answer, so one that cannot be kept shows only in the history, as a failed activity."""
    event = Event(journal=run.state.run.journal, name=name if isinstance(name, str) else "", value=value)
    run.events_unstored += 1
    try:
        await run.outages.outlast(lambda: start_local(names.KEEP_EVENT, event, None, f"keep the event {event.name}"))
        run.event_came()
    except FailureError:
        workflow.logger.warning('An `event` signal was dropped. It takes {"event": NAME, "value": VALUE}.')
    finally:
        run.events_unstored -= 1
