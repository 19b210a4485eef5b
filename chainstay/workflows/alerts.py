"""Starts the `on_failure` flow of a run that is ending badly."""

from temporalio import workflow
from temporalio.exceptions import FailureError

from chainstay.protocol import names
from chainstay.protocol.record import Record
from chainstay.protocol.state import Alert, State
from chainstay.workflows.children import start_child
from chainstay.workflows.outages import Outages, failure_of
from chainstay.workflows.run_state import start_local


async def alert(record: Record, state: State | None, outages: Outages) -> None:
    """Given the record as it will end, it adds a note if the alert fails. `state` is None if no step began."""
    if state:
        passed_over = bool(state.run.options.depth or state.run.options.dry_run or record.status == "cancelled")
    else:  # A schedule's run that gives way to a later one has this code too.
        passed_over = bool(record.error and record.error.code == "cancelled")
    failed_rows, first = state.failed_rows() if state else (0, None)
    if passed_over or not (error := record.error or first):
        return
    about = Alert(
        id=record.id,
        flow=record.flow,
        first_run_id=workflow.info().original_execution_run_id or workflow.info().run_id,
        run=state.run if state else None,
        status=record.status,
        error=error,
        failed_rows=failed_rows,
    )
    try:
        if child := await outages.outlast(lambda: start_local(names.ALERT, about, dict, "on_failure")):
            await (await start_child(child["flow"], child["id"], child["launch"], "on_failure"))
    except FailureError as failure:
        cause = failure.cause if isinstance(failure.cause, FailureError) else failure
        record.notes.append(f"The `on_failure` flow could not tell anyone: {failure_of(cause).message}")
