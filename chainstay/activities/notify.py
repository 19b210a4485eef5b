"""Prepares the flow that tells a person of a wait."""

from typing import Any

from temporalio import activity

from chainstay.clients.workflow_ids import child_id, outermost_id
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.launches import save_message_launch
from chainstay.engine.runtime import current_runtime
from chainstay.engine.wait_links import make_link
from chainstay.protocol import names
from chainstay.protocol.state import Notice


@activity.defn(name=names.NOTIFY)
@translates_errors
async def notify(notice: Notice) -> dict[str, Any]:
    """Gives its id and its launch."""
    runtime = current_runtime.get()
    run, wait = notice.run, notice.wait
    outermost = await outermost_id(activity.client(), run)
    about = {
        "run": outermost,
        "url": await make_link(runtime, outermost, wait),
        "flow": run.flow,
        **wait.model_dump(include={"id", "kind", "step", "message"}),
    }
    return await save_message_launch(runtime, wait.notify or "", child_id(run, f"notify-{wait.id}"), "notify", about)
