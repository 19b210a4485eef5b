"""One execution of a run: its state, and the few ways in which it waits.

Every coroutine keeps its place in the state, and can be started again from the top. So the run can continue as new
whenever no activity or child is in flight.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import FailureError

from chainstay.protocol.state import State
from chainstay.walk.flow_run import FlowRun, StoppedError
from chainstay.workflows.outages import Outages, failure_of

T = TypeVar("T")

NO_LIMIT = timedelta(days=30)
"""For an activity that has no timeout of its own. Temporal wants one."""
CRASH_RETRIES = RetryPolicy(
    initial_interval=timedelta(milliseconds=100), maximum_interval=timedelta(seconds=2), maximum_attempts=5
)
"""For a worker that dies. When they are used up, the workflow starts the activity anew."""
_LONGEST_HISTORY_BYTES = 16 * 1024 * 1024


class RunState(FlowRun):
    """The state of a run under way, with what it has in flight."""

    def __init__(self, state: State, outages: Outages) -> None:
        super().__init__(state)
        self.outages = outages
        self.renewing = False
        """It starts nothing more, so that it can continue as new or be suspended."""
        self.activities = 0
        self.local_activities = 0
        self.running_children: dict[str, bool] = {}
        """For each, whether it is a sub-flow that can be asked to suspend itself, and has not been."""
        self.unpauses = 0
        self.events_come = 0
        self.events_unstored = 0
        self._history = 0

    @property
    def in_flight(self) -> int:
        return self.activities + self.local_activities + len(self.running_children)

    @property
    def children_are_idle(self) -> bool:
        return all(child.idle for child in self.state.children.values())

    def number(self) -> int:
        self.state.counter += 1
        return self.state.counter

    def event_came(self) -> None:
        """Signals lengthen the history even while no step reaches a checkpoint."""
        self.events_come += 1
        self.renewing |= self._should_renew()

    def now(self) -> float:
        return workflow.time()

    def fault(self, error: Exception, step: str) -> None:
        self.stop(failure_of(error, step))

    async def checkpoint(self) -> None:
        if not self.failure and (self.renewing or self._should_renew()):
            self.renewing = True
            await workflow.wait_condition(lambda: self.failure is not None)
        if self.failure:
            raise StoppedError

    async def until(self, happened: Callable[[], bool], timeout: float | None = None) -> None:
        self._history += 5
        with suppress(TimeoutError):
            await workflow.wait_condition(lambda: self.failure is not None or happened(), timeout=timeout)
        if self.failure:
            raise StoppedError

    async def pause(self, seconds: float) -> None:
        await self.until(lambda: False, seconds)

    async def sleep(self, key: str, seconds: float) -> None:
        """A wait that keeps its end through continue-as-new. A dry run has no need to wait."""
        if seconds > 0 and not self.state.run.options.dry_run:
            left = self.state.timers.setdefault(key, workflow.time() + seconds) - workflow.time()
            if left > 0:
                await self.pause(left)

    async def local(self, name: str, message: Any, result: type[T], summary: str | None = None) -> T:
        try:
            return await self.outages.outlast(
                lambda: self.activity(lambda: start_local(name, message, result, summary), local=True), self.pause
            )
        except FailureError:
            if self.failure:
                raise StoppedError from None
            raise

    async def activity(self, start: Callable[[], "asyncio.Future[T]"], *, local: bool) -> T:
        await self.checkpoint()
        self.local_activities += local
        self.activities += not local
        self._history += 1 if local else 8
        try:
            return await self.cancellable(start())
        finally:
            self.local_activities -= local
            self.activities -= not local

    async def cancellable(self, handle: "asyncio.Future[T]") -> T:
        """Awaits an activity or child, which `stop` cancels."""
        self._handles.append(handle)
        try:
            if self.failure:
                handle.cancel()
            return await handle
        except asyncio.CancelledError:
            if self.failure:
                raise StoppedError from None
            raise
        finally:
            self._handles.remove(handle)

    def _should_renew(self) -> bool:
        """Renewing holds every branch until the slowest call has ended, so it waits for a quiet moment while it can."""
        info = workflow.info()
        # The history's own length is only brought up to date between workflow tasks, not between local activities.
        events = max(self._history, info.get_current_history_length())
        if events > self.tuning.longest_history or info.get_current_history_size() > _LONGEST_HISTORY_BYTES:
            return True
        is_long = events > self.tuning.long_history or info.is_continue_as_new_suggested()
        return is_long and not self.activities and self.children_are_idle


def start_local(name: str, message: Any, result: type[T] | None, summary: str | None = None) -> "asyncio.Future[T]":
    return workflow.start_local_activity(
        name,
        message,
        result_type=result,
        summary=summary and as_summary(summary),
        start_to_close_timeout=NO_LIMIT,
        retry_policy=CRASH_RETRIES,
    )


def as_summary(text: str) -> str:
    """One line, within the 400 bytes that Temporal allows it after encryption."""
    return " ".join(text.split()).encode()[:180].decode(errors="ignore")
