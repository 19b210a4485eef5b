"""Closes a run's own MCP sessions, on the worker that holds them."""

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.cancel_tasks import cancel_tasks
from chainstay.engine.runtime import current_runtime
from chainstay.protocol import names
from chainstay.protocol.messages import Run


@activity.defn(name=names.CLOSE_SESSIONS)
@translates_errors
async def close_sessions(run: Run) -> None:
    await cancel_tasks(run)
    await current_runtime.get().sessions.release(run.root)
