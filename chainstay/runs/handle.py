"""One run. Looking at it needs no worker: the record is in its memo, and the rest in the blob store."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, cast

from cachetools import LRUCache
from temporalio.api.common.v1 import WorkflowExecution as Execution
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryReverseRequest
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.service import RPCError, RPCStatusCode

from chainstay.clients.temporal import describe
from chainstay.clients.throttling import is_throttled
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError, suggest
from chainstay.flow.step import CallStep
from chainstay.json_values import dumps
from chainstay.protocol import decisions
from chainstay.protocol.decisions import Decision
from chainstay.protocol.messages import Header, Overflow, Run, Value
from chainstay.protocol.record import RUN_MEMO, STEP_MEMO, WITNESS_MEMO, Failure, Record, Status, StepRecord, Wait
from chainstay.storage import result_pages
from chainstay.storage.blobs import StoreError
from chainstay.storage.journal import generation_folder
from chainstay.storage.live_output import Line, LiveOutputReader
from chainstay.storage.values import Table

_POLL_SECONDS = 0.1
_LONGEST_POLL_SECONDS = 1.0
"""The longer a run has been followed, the less often Temporal is asked. Its end is heard at once all the same."""
_LONGEST_ID = 1000
"""Temporal has no longer one, and breaks the connection when it is asked for a much longer."""
_HANDLE = re.compile(rb'"\$(table|value)"')
_ENDINGS: dict[str, Status] = {"completed": "completed", "failed": "failed", "timed out": "failed"}
_PASSING = (RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.CANCELLED, RPCStatusCode.UNKNOWN)


class NoRunError(ChainstayError):
    """Temporal knows no run of that id."""


@dataclass
class View:
    """A run at one moment. The record has no output; `RunHandle.output` reads that."""

    record: Record
    run: Run | None
    """None until a worker has begun it."""
    output: Value | None
    task_queue: str
    behind: bool = False
    """Something has happened, such as a decision or a deadline, that no worker has acted on yet."""
    witnesses: list[str] = field(default_factory=list)
    """The blobs that it synced last. A store that lacks one has been rolled back."""

    @property
    def ended(self) -> bool:
        return self.record.status not in ("running", "waiting")

    @property
    def needs_a_person(self) -> bool:
        return self.record.status == "waiting" and not self.behind


async def read_record(found: WorkflowExecution) -> tuple[Record, Header]:
    try:
        header = await found.memo_value(RUN_MEMO, None, type_hint=Header)
    except KeyError:
        message = f"{found.id} was written with a payload codec that this client lacks. Use the Python API with yours."
        raise ChainstayError("invalid_input", message) from None
    record = as_temporal_sees(found, header.record if header else None)
    return record, header or Header(record=record)


def as_temporal_sees(found: WorkflowExecution, written: Record | None = None) -> Record:
    """The record that a run wrote, if any, with what only Temporal knows."""
    record = written or Record(id=found.id, flow=found.workflow_type)
    record.started_at = record.started_at or found.start_time.isoformat()
    closed = found.status not in (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)
    record.ended_at = found.close_time.isoformat() if closed and found.close_time else None
    if closed and found.status and record.status in ("running", "waiting"):  # It had no chance to say so itself.
        how = found.status.name.lower().replace("_", " ")
        record.status, record.waiting, record.held = _ENDINGS.get(how, "cancelled"), [], None
        if record.status != "completed":
            record.error = Failure(code="cancelled", message=f"The run was ended from outside: {how}.")
    return record


class RunHandle:
    """Looks at one run, and settles what it waits for."""

    def __init__(self, client: Client, runtime: Runtime, run_id: str) -> None:
        self.id = run_id
        self.started = False
        """Whether the call that gave this handle started the run, rather than finding it."""
        self._client = client
        self._runtime = runtime
        self._workflow = client.get_workflow_handle(run_id)
        self._overflows: LRUCache[str, Overflow] = LRUCache(200)

    async def exists(self) -> bool:
        return await describe(self._client, self.id) is not None

    async def view(self) -> View:
        if len(self.id.encode()) > _LONGEST_ID or (found := await describe(self._client, self.id)) is None:
            raise NoRunError("invalid_input", f"There is no run {self.id[:300]!r}. `chainstay runs` lists them.")
        record, header = await read_record(found)
        memo = await found.memo()
        steps = await self._overflown(header, record)
        steps |= {
            key.removeprefix(STEP_MEMO): StepRecord(**step)
            for key, step in memo.items()
            if key.startswith(STEP_MEMO) and step is not None
        }
        record.steps = dict(sorted(steps.items(), key=lambda item: item[1].position))
        witnesses = [memo.get(WITNESS_MEMO)]
        for pending in found.raw_description.pending_activities:
            for progress in await self._client.data_converter.decode(pending.heartbeat_details.payloads):
                if isinstance(progress, dict) and progress.get("step") in steps:
                    witnesses.append(progress.pop("mark", {}).get("newest"))
                    record.held = record.held or progress.pop("held", None)
                    step = steps[progress.pop("step")]
                    step.progress = (step.progress or {}) | progress  # One row's agent knows nothing of its table.
        behind = found.raw_description.HasField("pending_workflow_task")
        if behind and record.waiting and (decided := await self._unheard_decisions(found.run_id)):
            record.status, record.waiting = "running", [wait for wait in record.waiting if wait.id not in decided]
        for wait in record.waiting:
            if wait.run == self.id and wait.step in steps:
                steps[wait.step].status = "waiting"
        for step in steps.values():
            if step.status == "running" and record.status not in ("running", "waiting"):
                step.status = "cancelled"
        return View(record, header.run, header.output, found.task_queue, behind, [*filter(None, witnesses)])

    async def follow(self) -> AsyncGenerator[tuple[View, list[Line]], None]:
        """The run as it goes, with what it has said since the last time, from its start until it ends."""
        ended = asyncio.create_task(self._ended())
        reader: LiveOutputReader | None = None
        began = time.monotonic()
        try:
            while True:
                heard_end = ended.done()
                view = await self._view_patiently()
                if view.run and not reader:
                    reader = LiveOutputReader(self._runtime.blobs, view.run.root)
                lines = await reader.read(last=view.record.status != "running") if reader else []
                now = time.monotonic()
                due = now + min(max((now - began) / 10, _POLL_SECONDS), _LONGEST_POLL_SECONDS)
                yield view, lines
                if view.ended:
                    return
                if time.monotonic() > due:  # The caller has been busy with a wait, so more is about to happen.
                    began = time.monotonic()
                while True:  # Lines come from the store, which is read more often than Temporal is asked.
                    pause = _POLL_SECONDS / 2 if lines else _POLL_SECONDS  # More text is likely to follow.
                    await (asyncio.sleep(pause) if heard_end else asyncio.wait([ended], timeout=pause))
                    if time.monotonic() >= due or ended.done() != heard_end:
                        break
                    if reader and view.record.status == "running" and (lines := await reader.read(last=False)):
                        yield view, lines
        finally:
            ended.cancel()

    async def wait(self, *, for_people: bool = False) -> View:
        """Returns when the run has ended, or, unless `for_people`, when it only waits for a person."""
        if for_people:
            await self._ended()
        async with aclosing(self.follow()) as views:
            async for view, _ in views:
                if view.needs_a_person and not for_people:
                    break
        return view

    async def result(self) -> Any:
        """The flow's output, once it has ended. A failed or cancelled run raises its error."""
        with suppress(WorkflowFailureError, RPCError):
            shown = await self._workflow.result()
            if not _HANDLE.search(dumps(shown)):
                return shown
        view = await self.wait(for_people=True)
        if error := view.record.error:
            raise ChainstayError(error.code, error.message, details=error.details)  # type: ignore[arg-type]
        return await self.output(view)

    async def output(self, view: View) -> Any:
        """The whole output, however large. A table in it reads like a list, a page at a time."""
        if view.run is None or view.output is None:
            return None
        return await self._runtime.values(view.run).unpack(view.output)

    async def rows_so_far(self, view: View, step: str | None = None) -> Table | None:
        """The rows of a step in any state; by default, of the last step that has reached a table."""
        if view.run is None:
            return None
        run, steps = view.run, (await self._runtime.definitions.of(view.run)).steps
        if step is not None and step not in steps:
            raise ChainstayError("invalid_input", f"There is no step {step!r}. {suggest(step, steps, 'steps')}")
        for name in [step] if step else reversed(list(view.record.steps or steps)):
            spec = steps[name]
            for generation in reversed(range(run.generation + 1)) if spec.is_table else ():
                folder = generation_folder(run, name, generation)
                if (source := await result_pages.read_source(self._runtime.blobs, folder)) is not None:
                    return await result_pages.rows_so_far(
                        self._runtime.values(run), cast(CallStep, spec), folder, source.table
                    )
        return None

    async def decide(self, decision: Decision) -> Wait:
        """Settles one wait. It needs no worker: the run acts on it when one is up."""
        wait, checked = decisions.match(decision, (await self.view()).record.waiting)
        await self._workflow.signal("decide", decisions.with_checked_answer(wait, checked))
        return wait

    async def cancel(self) -> None:
        await self._workflow.cancel()

    async def _view_patiently(self) -> View:
        """Waits while Temporal restarts or throttles."""
        while True:
            try:
                return await self.view()
            except RPCError as error:
                if error.status not in _PASSING and not is_throttled(error):
                    raise
            await asyncio.sleep(_LONGEST_POLL_SECONDS)

    async def _overflown(self, header: Header, record: Record) -> dict[str, StepRecord]:
        """The steps that did not fit in the memo. It also gives the record its waits whole."""
        steps: dict[str, StepRecord] = {}
        key = header.overflow
        while key:
            if key not in self._overflows:
                try:
                    self._overflows[key] = await self._runtime.blobs.load(key, Overflow.model_validate_json)
                except StoreError:
                    if record.held:  # The record says that the store is away, which is what matters now.
                        break
                    raise
            overflow = self._overflows[key]
            if key == header.overflow and header.waits_cut and record.waiting and not record.held:
                record.waiting = [wait.model_copy() for wait in overflow.waiting]
            steps = {name: step.model_copy() for name, step in overflow.steps.items() if name not in steps} | steps
            key = overflow.previous
        return steps

    async def _unheard_decisions(self, execution: str) -> list[Any]:
        """The waits that have been decided since a worker last wrote the memo."""
        request = GetWorkflowExecutionHistoryReverseRequest(
            namespace=self._client.namespace,
            execution=Execution(workflow_id=self.id, run_id=execution),
            maximum_page_size=100,
        )
        events = (await self._client.workflow_service.get_workflow_execution_history_reverse(request)).history.events
        unheard = takewhile(lambda event: not event.HasField("workflow_task_completed_event_attributes"), events)
        signals = (event.workflow_execution_signaled_event_attributes for event in unheard)
        payloads = [each for signal in signals if signal.signal_name == "decide" for each in signal.input.payloads]
        return [each.get("id") for each in await self._client.data_converter.decode(payloads) if isinstance(each, dict)]

    async def _ended(self) -> None:
        with suppress(WorkflowFailureError, RPCError):
            await self._workflow.result()
