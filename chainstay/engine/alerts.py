"""Finds and prepares the flow that `on_failure` names."""

import asyncio
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from chainstay.clients.workflow_ids import child_id
from chainstay.engine.catalog import Catalog
from chainstay.engine.launches import save_message_launch
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.protocol.messages import Run
from chainstay.protocol.state import Alert
from chainstay.storage.blobs import STORE_ERRORS

_SECONDS = 600.0
"""The run that it tells of stays open until it has ended."""


def alert_id(about: Alert, suffix: str = "") -> str:
    run = about.run or Run(id=about.id, flow=about.flow, definition="", journal="", root="")
    return child_id(run, f"alert-{run.generation}{suffix}")


async def prepare_alert(runtime: Runtime, about: Alert, workflow_id: str) -> dict[str, Any]:
    """Gives its flow, id and launch, or nothing if there is none to start."""
    if not (name := await _flow_to_start(runtime, about)):
        return {}
    facts = {
        "run": about.id,
        "flow": about.flow,
        "status": about.status,
        "error": about.error.model_dump(include={"code", "message", "step"}),
        "failed_rows": about.failed_rows,
        "url": f"{runtime.settings.console_address}/runs/{quote(about.id, safe='')}",
    }
    # With the run's own token, a reset finds the alert's journal, and another run under the same id does not.
    token = about.run.journal.rpartition("/")[2] if about.run else about.first_run_id
    return await save_message_launch(runtime, name, workflow_id, token, facts, timeout=_SECONDS)


def has_alerts(catalog: Catalog) -> bool:
    return bool(_for_all_flows(catalog)) or any(flow.on_failure for flow in catalog.flows().values())


async def _flow_to_start(runtime: Runtime, about: Alert) -> str | None:
    """By the files as they are now, as far as they can be read: a broken one may be the very failure."""
    catalog, own = runtime.catalog, None
    if about.run:
        with suppress(*STORE_ERRORS):
            own = await asyncio.to_thread(catalog.current, (await runtime.definitions.of(about.run)).flow)
    own = own or await asyncio.to_thread(catalog.as_far_as_readable, about.flow)
    if own and "on_failure" in own.model_fields_set:
        return own.on_failure
    return await asyncio.to_thread(_for_all_flows, catalog)


def _for_all_flows(catalog: Catalog) -> str | None:
    with suppress(ChainstayError):
        return catalog.connections().on_failure
    return None
