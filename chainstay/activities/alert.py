"""Prepares the flow that `on_failure` names."""

import asyncio
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from temporalio import activity

from chainstay.clients.workflow_ids import child_id, is_sub_flow
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.launches import save_message_launch
from chainstay.engine.runtime import Runtime, current_runtime
from chainstay.errors import ChainstayError
from chainstay.protocol import names
from chainstay.protocol.messages import Run
from chainstay.protocol.state import Alert
from chainstay.storage.blobs import STORE_ERRORS

_SECONDS = 600.0
"""The run that it tells of stays open until it has ended."""


@activity.defn(name=names.ALERT)
@translates_errors
async def alert(about: Alert) -> dict[str, Any]:
    """Gives its flow, id and launch, or nothing if there is none to start."""
    runtime = current_runtime.get()
    if not (name := await _flow_to_start(runtime, about)):
        return {}
    if not about.run and is_sub_flow(await activity.client().get_workflow_handle(about.id).describe()):
        return {}  # It failed before it knew that it was one. Its parent answers for it.
    run = about.run or Run(id=about.id, flow=about.flow, definition="", journal="", root="")
    facts = {
        "run": about.id,
        "flow": about.flow,
        "status": about.status,
        "error": about.error.model_dump(include={"code", "message", "step"}),
        "failed_rows": about.failed_rows,
        "url": f"{runtime.settings.console_address}/runs/{quote(about.id, safe='')}",
    }
    # With the run's own token, a reset finds the alert's journal, and another run under the same id does not.
    child, token = child_id(run, f"alert-{run.generation}"), run.journal.rpartition("/")[2] or about.first_run_id
    return await save_message_launch(runtime, name, child, token, facts, timeout=_SECONDS)


async def _flow_to_start(runtime: Runtime, about: Alert) -> str | None:
    """By the files as they are now, as far as they can be read: a broken one may be the very failure."""
    catalog, own = runtime.catalog, None
    if about.run:
        with suppress(*STORE_ERRORS):
            own = await asyncio.to_thread(catalog.current, (await runtime.definitions.of(about.run)).flow)
    own = own or await asyncio.to_thread(catalog.as_far_as_readable, about.flow)
    if own and "on_failure" in own.model_fields_set:
        return own.on_failure
    with suppress(ChainstayError):
        return (await asyncio.to_thread(catalog.connections)).on_failure
    return None
