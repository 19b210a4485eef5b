"""The workflow ids of sub-flows: PARENT/NAME, or OUTERMOST/~DIGEST where that would be too long for Temporal."""

import re

from temporalio.client import Client, WorkflowExecution

from chainstay.json_values import digest
from chainstay.protocol.messages import Run
from chainstay.protocol.names import LONGEST_ID, fitted_id

_DIGITS = 20
_SHORTENED = re.compile(rf"/~[0-9a-f]{{{_DIGITS}}}(?=/|$)")


def child_id(parent: Run, name: str) -> str:
    whole = f"{parent.id}/{name}"
    if len(whole.encode()) <= LONGEST_ID:
        return whole
    return fitted_id(_head(parent), f"/~{digest(whole.encode())[:_DIGITS]}")


def cut_head(workflow_id: str) -> str | None:
    """How the outermost id starts, where a sub-flow's id may have had no room for all of it."""
    found = _SHORTENED.search(workflow_id)
    is_full = len(workflow_id.encode()) > LONGEST_ID - 4  # The cut spares a character, of up to four bytes.
    return workflow_id[: found.start()] if found and is_full else None


def is_sub_flow(found: WorkflowExecution) -> bool:
    """Other children are runs of their own, which a host's workflow has started."""
    return bool(found.parent_id and (found.id.startswith(f"{found.parent_id}/") or _SHORTENED.search(found.id)))


async def outermost_id(client: Client, run: Run) -> str:
    """The id of the run that a sub-flow is a part of. A shortened id may hold only its start, so Temporal is asked."""
    name = run.id
    for _ in range(run.options.depth):
        if _SHORTENED.search(name):
            name = (await client.get_workflow_handle(name).describe()).parent_id or name
        else:
            name = name.rpartition("/")[0]
    return name


def _head(run: Run) -> str:
    """The outermost id, or as much of it as the run's own has."""
    found = _SHORTENED.search(run.id)
    return run.id[: found.start()] if found else run.id.rsplit("/", run.options.depth)[0]
