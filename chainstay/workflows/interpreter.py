"""The one workflow, which runs every flow. Its type is the flow's name."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy, SearchAttributeKey
from temporalio.exceptions import ActivityError, ApplicationError, FailureError

from chainstay.errors import ChainstayError
from chainstay.protocol import messages
from chainstay.protocol.messages import ChildWaits, Ending, Header, Outcome, Result, Start, State, Value
from chainstay.protocol.record import RUN_MEMO, STEP_MEMO, Failure, Record, StepRecord
from chainstay.workflows.decisions import Decisions
from chainstay.workflows.graph_walk import GraphWalk
from chainstay.workflows.jobs import RUNNERS
from chainstay.workflows.run_state import ACTIVITY_ERRORS, RunState, failure_of, start_local
from chainstay.workflows.step_driver import HOME_PATIENCE, StepDriver, home_queue

_SCHEDULED = SearchAttributeKey.for_datetime("TemporalScheduledStartTime")
_CANCELLED = Failure(code="cancelled", message="The run was cancelled.")


# Not sandboxed: re-importing for each run costs more than the run, and the import rules keep this code pure.
@workflow.defn(dynamic=True, sandboxed=False)
class Interpreter:
    def __init__(self) -> None:
        info = workflow.info()
        self._record = Record(
            id=info.workflow_id, flow=info.workflow_type, started_at=info.workflow_start_time.isoformat()
        )
        self._output: Value | None = None
        self._run: RunState | None = None
        self._people: Decisions | None = None
        self._published: Header | None = None
        self._published_at = workflow.time()
        self._told_parent: tuple[list[str], bool] = ([], False)

    @workflow.run
    async def run(self, arguments: Sequence[RawValue]) -> Any:
        try:
            run = self._run = RunState(await self._first_state(arguments))
        except (*ACTIVITY_ERRORS, asyncio.CancelledError) as error:
            cancelled = isinstance(error, asyncio.CancelledError) or workflow.cancellation_reason() is not None
            return self._end(Result(error=_CANCELLED if cancelled else failure_of(error)))
        self._record.started_at = run.state.run.started_at
        people = self._people = Decisions(run)
        walk = GraphWalk(StepDriver(run, people, RUNNERS))
        while run.running_steps:
            try:
                await self._watch(run)
            except asyncio.CancelledError:
                run.stop(_CANCELLED)
        del walk
        ending = asyncio.create_task(self._finish(run, people))
        while not ending.done():  # The steps are over, so a late cancel has nothing left to stop.
            with suppress(asyncio.CancelledError):
                await asyncio.shield(ending)
        return self._end(ending.result())

    @workflow.query
    def status(self) -> Record:
        steps = self._run.state.steps if self._run else {}
        return self._summary().model_copy(update={"steps": {name: self._step(name) for name in steps}})

    @workflow.update(name="decide")
    async def decide(self, decision: Any) -> dict[str, Any]:
        assert self._people
        try:
            return {"decided": (await self._people.decide(decision)).model_dump(include={"id", "kind", "step"})}
        except ChainstayError as error:
            raise ApplicationError(error.message, type=error.code) from None

    @decide.validator
    def _validate(self, decision: Any) -> None:
        try:
            if self._people is None:
                raise ChainstayError("invalid_input", "The run waits for nothing.")
            self._people.check(decision)
        except ChainstayError as error:
            raise ApplicationError(error.message, type=error.code) from None

    @workflow.signal(name="decide")
    async def decide_unheard(self, decision: Any) -> None:
        """The same as the update, but it needs no worker to be up, and a late one is ignored."""
        await workflow.wait_condition(lambda: self._people is not None)
        assert self._people
        with suppress(ChainstayError):
            await self._people.decide(decision)

    @workflow.signal(name=messages.CHILD_WAITS)
    def child_waits(self, news: ChildWaits) -> None:
        if self._run and news.run in self._run.children:
            self._run.children[news.run] = news

    async def _first_state(self, arguments: Sequence[RawValue]) -> State:
        info, converter = workflow.info(), workflow.payload_converter()
        # A workflow retry or cron also sets `continued_run_id`, but passes on the starter's own arguments.
        carried = workflow.memo_value("chainstay.continued", None) == info.continued_run_id
        if info.continued_run_id and carried and len(arguments) == 2:
            return converter.from_payload(arguments[1].payload, State)
        if info.attempt > 1:
            message = (
                "A workflow retry policy would repeat the run's writes. Use `chainstay retry` on the first attempt."
            )
            raise ApplicationError(message, type="invalid_input", non_retryable=True)
        try:
            given, launch = [*converter.from_payloads([each.payload for each in arguments]), None, None][:2]
            scheduled = info.typed_search_attributes.get(_SCHEDULED)
            start = Start(
                flow=info.workflow_type,
                input=given,
                launch=launch,
                id=info.workflow_id,
                first_run_id=info.run_id,
                started_at=self._record.started_at,
                scheduled_at=scheduled and scheduled.isoformat(),
            )
            converter.from_payloads(converter.to_payloads([[[[start]]]]))
        except (RuntimeError, ValueError, KeyError):
            raise ApplicationError(
                "The input is not JSON that can be read.", type="invalid_input", non_retryable=True
            ) from None
        return await start_local(messages.BEGIN, start, State)  # type: ignore[no-any-return]

    async def _watch(self, run: RunState) -> None:
        """Waits for the next thing that the run as a whole must do."""

        def renewable() -> bool:
            return run.renewing and not run.in_flight and not run.failure and workflow.all_handlers_finished()

        def behind() -> bool:
            # Between two local activities nobody could read the memo, so writing it there would only cost events.
            settled = not run.local_activities or workflow.time() > self._published_at + 1
            return settled and (bool(run.changed) or self._header() != self._published)

        limit = run.state.timeout if not run.failure else None
        left = limit and run.state.timers.setdefault("/", workflow.time() + limit) - workflow.time()
        try:
            await workflow.wait_condition(
                lambda: not run.running_steps or renewable() or behind(), timeout=left and max(left, 0.001)
            )
        except TimeoutError:
            run.stop(Failure(code="timeout", message=f"The flow {run.state.run.flow} did not end within {limit:g} s."))
        if run.running_steps and renewable():
            run.changed.update(run.state.steps)
            memo = self._memo() | {"chainstay.continued": workflow.info().run_id}
            workflow.continue_as_new(args=[None, run.state], memo=memo)
        if run.running_steps and behind():
            workflow.upsert_memo(self._memo())
            await self._tell_parent(run)

    async def _tell_parent(self, run: RunState) -> None:
        parent, record = workflow.info().parent, self._summary()
        news = ([wait.id for wait in record.waiting], record.status == "waiting")
        if parent and run.state.run.options.depth and news != self._told_parent:
            self._told_parent = news
            with suppress(FailureError):
                await workflow.get_external_workflow_handle(parent.workflow_id).signal(
                    messages.CHILD_WAITS, ChildWaits(run=record.id, waits=record.waiting, idle=news[1])
                )

    async def _finish(self, run: RunState, people: Decisions) -> Result:
        state = run.state
        await people.announced()
        if not state.run.options.depth and (queue := home_queue(state.home)):
            with suppress(ActivityError):  # A worker that is gone holds no sessions.
                await workflow.execute_activity(
                    messages.RELEASE,
                    state.run,
                    task_queue=queue,
                    schedule_to_start_timeout=HOME_PATIENCE,
                    start_to_close_timeout=timedelta(seconds=10),
                    retry_policy=RetryPolicy(maximum_attempts=1),
                )
        state.units, state.timers = {}, {}
        try:
            result: Result | None = None if run.failure else _plain_ending(state)
            ending = Ending(state=state, completed=not run.failure)
            result = result or await start_local(messages.FINISH, ending, Result)
        except ACTIVITY_ERRORS as error:
            result = Result(error=failure_of(error))
        assert result
        await workflow.wait_condition(workflow.all_handlers_finished)
        failure = run.failure or result.error
        doubts = (step.error for step in state.steps.values() if step.error and step.error.code == "outcome_unknown")
        if failure and failure.code != "cancelled" and state.run.options.depth:
            failure = next(doubts, failure)  # Or the parent's fallback would repeat the write.
        return result.model_copy(update={"error": failure})

    def _end(self, result: Result) -> Any:
        failure = self._record.error = result.error
        self._record.status = "completed" if not failure else "cancelled" if failure == _CANCELLED else "failed"
        self._output = None if failure else result.value
        workflow.upsert_memo(self._memo())
        self._record.output = result.plain
        if failure == _CANCELLED:
            raise asyncio.CancelledError
        state = self._run.state if self._run else None
        for_parent = [_outcome(state, result)] if state and state.run.options.depth else []
        if failure:
            raise ApplicationError(failure.message, *for_parent, type=failure.code, non_retryable=True) from None
        return for_parent[0] if for_parent else result.plain

    def _summary(self) -> Record:
        run, record = self._run, self._record
        if run is None or self._people is None:
            return record
        waiting = self._people.waiting() if record.status == "running" else []
        idle = not run.activities and not run.local_activities and all(child.idle for child in run.children.values())
        status = "waiting" if waiting and idle else record.status
        return record.model_copy(update={"status": status, "waiting": waiting, "usage": run.state.usage})

    def _step(self, name: str) -> StepRecord:
        assert self._run
        state = self._run.state.steps[name]
        return StepRecord.model_construct(**{field: getattr(state, field) for field in StepRecord.model_fields})

    def _header(self) -> Header:
        return Header(record=self._summary(), run=self._run.state.run if self._run else None, output=self._output)

    def _memo(self) -> dict[str, Any]:
        """What has changed. A key per step keeps the history linear in steps."""
        header = self._header()
        memo: dict[str, Any] = (
            {} if header == self._published and not (self._run and self._run.renewing) else {RUN_MEMO: header}
        )
        self._published, self._published_at = header.model_copy(deep=True), workflow.time()
        if self._run:
            for name in sorted(self._run.changed):
                memo[STEP_MEMO + name] = self._step(name).model_dump(exclude_defaults=True)
            self._run.changed.clear()
        return memo


def _plain_ending(state: State) -> Result | None:
    """The result of a run that has no output to render, no session to close and nothing for a retry to start from."""
    value = state.last_output()
    eventful = any(step.error or step.partial or step.rows for step in state.steps.values())
    needed = state.output_reads is not None or value.blob or value.tables or state.home or state.run.options.depth
    return None if eventful or needed or state.usage else Result(value=value, plain=value.data)


def _outcome(state: State, result: Result) -> Outcome:
    partial = any(step.partial or (step.status == "failed" and not step.recovered) for step in state.steps.values())
    return Outcome(
        value=result.value, error=result.error, partial=partial, wrote=state.wrote, usage=state.usage, home=state.home
    )
