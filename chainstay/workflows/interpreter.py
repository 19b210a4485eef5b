"""The one workflow, which runs every flow. Its type is the flow's name."""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, FailureError

from chainstay.errors import ChainstayError
from chainstay.protocol import names
from chainstay.protocol.batch import Outcome
from chainstay.protocol.decisions import Decision, with_checked_answer
from chainstay.protocol.messages import Header, Value
from chainstay.protocol.record import Failure, Record, Usage, usage_and_cost
from chainstay.protocol.state import Child, Ending, Evaluated, State
from chainstay.walk.graph_walk import GraphWalk
from chainstay.workflows.alerts import alert
from chainstay.workflows.batches import SESSION_PATIENCE, session_queue
from chainstay.workflows.children import suspend_children
from chainstay.workflows.decisions import Decisions
from chainstay.workflows.events import keep_event
from chainstay.workflows.memo import Memo, record_of
from chainstay.workflows.outages import failure_of
from chainstay.workflows.run_state import RunState, start_local
from chainstay.workflows.start import CONTINUED_MEMO, begin_run
from chainstay.workflows.step_driver import StepDriver

T = TypeVar("T")
_CANCELLED = Failure(code="cancelled", message="The run was cancelled.")
_CHILD_PATIENCE = 5.0
"""How long a run that wants to continue as new lets its busy sub-flows end by themselves."""


# Not sandboxed: re-importing for each run costs more than the run, and the import rules keep this code pure.
@workflow.defn(dynamic=True, sandboxed=False)
class Interpreter:
    """Begins a run, walks its graph and ends it. Meanwhile it keeps the memo and takes decisions."""

    def __init__(self) -> None:
        info = workflow.info()
        self._record = Record(
            id=info.workflow_id, flow=info.workflow_type, started_at=info.workflow_start_time.isoformat()
        )
        self._output: Value | None = None
        self._run: RunState | None = None
        self._decisions: Decisions | None = None
        self._memo = Memo(self._header)
        self._suspending = False
        self._told_parent: tuple[list[str], bool] | None = None
        self._telling = asyncio.Lock()

    @workflow.run
    async def run(self, arguments: Sequence[RawValue]) -> Any:
        try:
            state = await begin_run(arguments, self._memo.outages)
        except (FailureError, asyncio.CancelledError) as error:
            cancelled = isinstance(error, asyncio.CancelledError) or workflow.cancellation_reason() is not None
            result = Evaluated(error=_CANCELLED if cancelled else failure_of(error))
            await _despite_cancel(self._close_record(result))
            self._memo.write_header()
            return self._end(result)
        run = self._run = self._memo.run = RunState(state, self._memo.outages)
        self._record.started_at = state.run.started_at
        self._told_parent = None if state.pending or state.children else ([], False)
        run.renewing = self._suspending
        decisions = self._decisions = Decisions(run)
        self._walk = GraphWalk(StepDriver(run, decisions))
        reporting = asyncio.create_task(self._keep_reporting(run))
        while run.running_steps:
            try:
                if await self._watch(run):
                    return Outcome(suspended=True)
            except asyncio.CancelledError:
                run.stop(_CANCELLED)
        result = await _despite_cancel(self._finish(run, decisions))
        reporting.cancel()
        return self._end(result)

    @workflow.query
    def status(self) -> Record:
        steps = self._run.state.steps if self._run else {}
        return self._summary().model_copy(update={"steps": {name: record_of(step) for name, step in steps.items()}})

    @workflow.update(name="decide")
    async def decide(self, decision: Any) -> dict[str, Any]:
        assert self._decisions
        try:
            return {"decided": (await self._decisions.decide(decision)).model_dump(include={"id", "kind", "step"})}
        except ChainstayError as error:
            raise ApplicationError(error.message, type=error.code) from None

    @decide.validator
    def _validate(self, decision: Any) -> None:
        try:
            if self._decisions is None:
                raise ChainstayError("invalid_input", "The run waits for nothing.")
            with_checked_answer(*self._decisions.check(decision))  # A validator is never replayed.
        except ChainstayError as error:
            raise ApplicationError(error.message, type=error.code) from None

    @workflow.signal(name="decide")
    async def decide_unheard(self, decision: Any) -> None:
        """The same as the update, but it needs no worker to be up, and a late one is ignored."""
        await workflow.wait_condition(lambda: self._decisions is not None)
        assert self._decisions
        with suppress(ChainstayError):
            await self._decisions.decide(decision)
        with suppress(ValidationError):
            await self._tell_parent(Decision.model_validate(decision))

    @workflow.signal(name=names.CHILD_WAITS)
    def child_waits(self, news: Child) -> None:
        if self._decisions:
            self._decisions.hear_from(news)

    @workflow.signal(name=names.EVENT)
    async def event(self, event: Any = None, value: Any = None) -> None:
        """Takes `{"event": NAME, "value": VALUE}`, or the name and the value as two arguments."""
        if isinstance(event, dict):
            event, value = event.get("event", event.get("name")), event.get("value")
        await workflow.wait_condition(lambda: self._run is not None)
        assert self._run
        await keep_event(self._run, event, value)

    @workflow.signal(name=names.EVENT_CAME)
    def event_came(self) -> None:
        if self._run:  # Otherwise no step has looked yet.
            self._run.event_came()

    @workflow.signal(name=names.UNPAUSED)
    def unpaused(self) -> None:
        if self._run:
            self._run.unpauses += 1

    @workflow.signal(name=names.SUSPEND)
    def suspend(self) -> None:
        """The parent is about to continue as new."""
        self._suspending = workflow.info().parent is not None
        if self._run:
            self._run.renewing |= self._suspending

    async def _watch(self, run: RunState) -> bool:
        """Waits for the next thing that the run as a whole must do. True if it has suspended itself."""

        def renewing() -> bool:
            return run.renewing and not run.failure

        def is_still() -> bool:
            return renewing() and not run.in_flight and workflow.all_handlers_finished()

        def has_children_to_suspend() -> bool:
            return renewing() and any(run.running_children.values())

        limit = run.state.timeout if not run.failure else None
        left = limit and run.state.timers.setdefault("/", workflow.time() + limit) - workflow.time()
        try:
            await workflow.wait_condition(
                lambda: not run.running_steps or is_still() or has_children_to_suspend(),
                timeout=left and max(left, 0.001),
            )
        except TimeoutError:
            run.stop(Failure(code="timeout", message=f"The flow {run.state.run.flow} did not end within {limit:g} s."))
        if has_children_to_suspend():
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: run.children_are_idle, timeout=_CHILD_PATIENCE)
            await suspend_children(run)
        if not (run.running_steps and is_still()):
            return False
        if self._suspending:
            saved = run.state.model_copy(deep=True)
            await run.outages.outlast(lambda: start_local(names.SUSPEND_RUN, saved, None))
            return is_still() and saved == run.state
        memo = await self._memo.whole() | {CONTINUED_MEMO: workflow.info().run_id}
        if is_still() and not self._suspending:
            workflow.continue_as_new(args=[None, run.state], memo=memo)
        run.changed.update(run.state.steps)
        return False

    async def _keep_reporting(self, run: RunState) -> None:
        while True:
            await self._memo.wait_until_due()
            if not run.running_steps:
                return
            await self._memo.write()
            await self._tell_parent()

    async def _tell_parent(self, *heard: Decision, usage: Usage | None = None) -> None:
        parent = workflow.info().parent
        if not (parent and self._run and self._run.state.run.options.depth):
            return
        async with self._telling:  # Two signals that are under way together may arrive in either order.
            record = self._summary()
            news = ([wait.id for wait in record.waiting], record.status == "waiting")
            if heard or usage or news != self._told_parent:
                self._told_parent = news
                acknowledged = [Decision(action=each.action, id=each.id) for each in heard]
                with suppress(FailureError):
                    await workflow.get_external_workflow_handle(parent.workflow_id).signal(
                        names.CHILD_WAITS,
                        Child(
                            run=record.id, waits=record.waiting, idle=news[1], decisions=acknowledged, usage=usage or {}
                        ),
                    )

    async def _finish(self, run: RunState, decisions: Decisions) -> Evaluated:
        state = run.state
        if unfinished := [name for name, step in state.steps.items() if not step.ended]:
            message = (
                f"The step {unfinished[0]} never ended, through a fault in the worker. `retry` carries the run on."
            )
            run.stop(Failure(code="internal", message=message, step=unfinished[0]))
        await decisions.announced()
        await _close_sessions(state)
        state.units, state.timers, state.children = {}, {}, {}
        if run.failure and run.failure.code == "storage" and run.failure.details:
            state.witness = run.failure.details["missing"]  # No retry may begin until the store has it again.
        result = None if run.failure else _plain_ending(state)
        if result is None:
            ending = Ending(state=state, completed=not run.failure)
            try:
                result = await run.outages.outlast(lambda: start_local(names.FINISH_RUN, ending, Evaluated))
                state.witness = result.stored or state.witness
            except FailureError as error:
                result = Evaluated(error=failure_of(error))
        failure = run.failure or result.error
        doubts = (step.error for step in state.steps.values() if step.error and step.error.code == "outcome_unknown")
        if failure and failure.code not in ("cancelled", "storage") and state.run.options.depth:
            failure = next(doubts, failure)  # Or the parent's fallback would repeat the write.
        result.error = failure
        if failure == _CANCELLED and state.usage:
            await self._tell_parent(usage=state.usage)
        await self._close_record(result)
        await workflow.wait_condition(workflow.all_handlers_finished)
        await self._memo.write()
        return result

    async def _close_record(self, result: Evaluated) -> None:
        """The alert comes first, since a run that shows as ended may be retried, or lose its hosting worker."""
        failure = result.error
        status = "completed" if not failure else "cancelled" if failure == _CANCELLED else "failed"
        closed = self._record.model_copy(update={"status": status, "error": failure, "notes": result.notes})
        await alert(closed, self._run.state if self._run else None, self._memo.outages)
        self._record, self._output = closed, None if failure else result.value

    def _end(self, result: Evaluated) -> Any:
        self._record.output = result.plain
        if result.error == _CANCELLED:
            raise asyncio.CancelledError
        state = self._run.state if self._run else None
        for_parent = [state.outcome(result.value, result.error)] if state and state.run.options.depth else []
        if failure := result.error:
            raise ApplicationError(failure.message, *for_parent, type=failure.code, non_retryable=True) from None
        return for_parent[0] if for_parent else result.plain

    def _summary(self) -> Record:
        run, record, held = self._run, self._record, self._memo.outages.reason
        if run is None or self._decisions is None:
            return record.model_copy(update={"held": held})
        waiting = self._decisions.waiting() if record.status == "running" else []
        notifying = run.running_children.keys() - run.state.children.keys()
        idle = not (run.activities or run.local_activities or notifying) and run.children_are_idle
        status = "waiting" if waiting and idle else record.status
        spent = usage_and_cost(run.state.usage)
        return record.model_copy(update={"status": status, "waiting": waiting, "held": held, **spent})

    def _header(self) -> Header:
        return Header.model_construct(
            record=self._summary(), run=self._run.state.run if self._run else None, output=self._output
        )


async def _despite_cancel(work: Coroutine[Any, Any, T]) -> T:
    """Once the steps are over, a late cancel has nothing left to stop."""
    task = asyncio.create_task(work)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(task)
    return task.result()


async def _close_sessions(state: State) -> None:
    if not state.run.options.depth and (queue := session_queue(state.session_worker)):
        with suppress(ActivityError):  # A worker that is gone holds no sessions.
            await workflow.execute_activity(
                names.CLOSE_SESSIONS,
                state.run,
                task_queue=queue,
                schedule_to_start_timeout=SESSION_PATIENCE,
                start_to_close_timeout=timedelta(seconds=10),
                retry_policy=RetryPolicy(maximum_attempts=1),
            )


def _plain_ending(state: State) -> Evaluated | None:
    """The result of a run that has no output to render, no session to close and nothing for a retry to start from."""
    value = state.last_output()
    eventful = any(step.error or step.partial or step.rows for step in state.steps.values())
    needed = state.output_reads is not None or value.is_large or state.session_worker or state.run.options.depth
    return None if eventful or needed or state.usage or state.remembers else Evaluated(value=value, plain=value.data)
