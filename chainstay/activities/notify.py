"""Prepares the flow that tells a person of a wait."""

import asyncio
from typing import Any

from temporalio import activity

from chainstay.clients.workflow_ids import child_id, outermost_id
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.launches import prepare_launch, save_launch
from chainstay.engine.runtime import current_runtime
from chainstay.engine.wait_links import make_link
from chainstay.protocol import names
from chainstay.protocol.messages import Options
from chainstay.protocol.state import Notice


@activity.defn(name=names.NOTIFY)
@translates_errors
async def notify(notice: Notice) -> dict[str, Any]:
    """Gives its id and its launch."""
    runtime = current_runtime.get()
    run, wait = notice.run, notice.wait
    flow = await asyncio.to_thread(runtime.catalog.named, wait.notify or "")
    outermost = await outermost_id(activity.client(), run)
    about = {
        "run": outermost,
        "url": await make_link(runtime, outermost, wait),
        "flow": run.flow,
        **wait.model_dump(include={"id", "kind", "step", "message"}),
    }
    given = {name: value for name, value in about.items() if flow.inputs is None or name in flow.inputs}
    child = child_id(run, f"notify-{wait.id}")
    launch = await prepare_launch(runtime, lambda: flow, child, "notify", given, options=Options(quiet=True, depth=1))
    return {"id": child, "launch": await save_launch(runtime.blobs, launch)}
