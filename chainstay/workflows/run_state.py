"""One execution of a run: its state, and the few ways in which it waits.

Every coroutine keeps its place in the state, and can be started again from the top. So the run can continue as new
whenever no activity or child is in flight.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError

from chainstay.protocol.messages import ChildWaits, State
from chainstay.protocol.record import Failure, Usage, add_counts, total_tokens

T = TypeVar("T")

_LOCAL_TIMEOUT = timedelta(days=30)
"""A step's own `timeout` is the only limit on its call."""
RETRY_POLICY = RetryPolicy(
    initial_interval=timedelta(milliseconds=100), maximum_interval=timedelta(seconds=2), maximum_attempts=100
)
"""For a worker that dies or a blob store that fails. A call's own retries happen inside its activity."""
_MOST_EVENTS = 4000
ACTIVITY_ERRORS = (ActivityError, ApplicationError, CancelledError)
"""A local activity raises the cause itself."""


class StoppedError(Exception):
    """The run is ending, so nothing more starts."""


class RunState:
    def __init__(self, state: State) -> None:
        self.state = state
        self.failure: Failure | None = None
        self.renewing = False
        self.activities = 0
        self.local_activities = 0
        self.children: dict[str, ChildWaits] = {}
        self.running_steps = 0
        self.changed: set[str] = set(state.steps)
        """The steps that the memo is behind on."""
        self._handles: list[asyncio.Future[Any]] = []
        self._events = 0

    @property
    def in_flight(self) -> int:
        return self.activities + self.local_activities + len(self.children)

    @property
    def is_long(self) -> bool:
        # The history's own length is only brought up to date between workflow tasks, not between local activities.
        return self._events > _MOST_EVENTS or workflow.info().is_continue_as_new_suggested()

    def number(self) -> int:
        self.state.counter += 1
        return self.state.counter

    def stop(self, failure: Failure) -> None:
        """The first failure is the run's. It cancels whatever else is in flight."""
        if self.failure is None:
            self.failure = failure
            for handle in self._handles:
                handle.cancel()

    def note(self, step: str, text: str) -> None:
        if text not in self.state.steps[step].notes:
            self.state.steps[step].notes.append(text)
            self.changed.add(step)

    def spend(self, step: str, usage: Usage) -> None:
        if usage:
            self.state.usage = add_counts(self.state.usage, usage)
            self.state.steps[step].usage = add_counts(self.state.steps[step].usage, usage)
            self.changed.add(step)
            if self.tokens_left is not None and self.tokens_left < 0:
                used = f"{total_tokens(self.state.usage):,} tokens"
                message = f"The run has used {used}, more than its `max_total_tokens` of {self.state.max_tokens:,}."
                self.stop(Failure(code="too_large", message=message, step=step))

    @property
    def tokens_left(self) -> int | None:
        return None if self.state.max_tokens is None else self.state.max_tokens - total_tokens(self.state.usage)

    async def checkpoint(self) -> None:
        """Comes before anything is started."""
        if self.renewing or (self.is_long and not self.failure):
            self.renewing = True
            await workflow.wait_condition(lambda: self.failure is not None)
        if self.failure:
            raise StoppedError

    async def until(self, happened: Callable[[], bool], timeout: float | None = None) -> None:
        self._events += 5
        with suppress(TimeoutError):
            await workflow.wait_condition(lambda: self.failure is not None or happened(), timeout=timeout)
        if self.failure:
            raise StoppedError

    async def sleep(self, key: str, seconds: float) -> None:
        """A wait that keeps its end through continue-as-new. A dry run has no need to wait."""
        if seconds and not self.state.run.options.dry_run:
            left = self.state.timers.setdefault(key, workflow.time() + seconds) - workflow.time()
            if left > 0:
                await self.until(lambda: False, left)

    def forget(self, key: str) -> None:
        """Drops what is kept for a unit that has ended, and for those inside it."""
        for kept in (self.state.units, self.state.timers):
            for name in [name for name in kept if name == key or name.startswith(f"{key}/")]:
                del kept[name]

    async def local(self, name: str, message: Any, result: type[T], summary: str | None = None) -> T:
        await self.checkpoint()
        self.local_activities += 1
        self._events += 1
        try:
            return await self.cancellable(start_local(name, message, result, summary))  # type: ignore[no-any-return]
        finally:
            self.local_activities -= 1

    @asynccontextmanager
    async def remote(self) -> AsyncIterator[None]:
        await self.checkpoint()
        self.activities += 1
        self._events += 8
        try:
            yield
        finally:
            self.activities -= 1

    async def cancellable(self, handle: "asyncio.Future[T]") -> T:
        """Awaits an activity or child, which `stop` cancels."""
        self._handles.append(handle)
        try:
            if self.failure:
                handle.cancel()
            return await handle
        except (asyncio.CancelledError, *ACTIVITY_ERRORS):
            if self.failure:
                raise StoppedError from None
            raise
        finally:
            self._handles.remove(handle)

    async def together(self, *work: Awaitable[T]) -> list[T]:
        """Runs things side by side, and leaves none of them running."""
        results = await asyncio.gather(*work, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results  # type: ignore[return-value]


def start_local(name: str, message: Any, result: type | None, summary: str | None = None) -> "asyncio.Future[Any]":
    return workflow.start_local_activity(
        name,
        message,
        result_type=result,
        summary=summary,
        start_to_close_timeout=_LOCAL_TIMEOUT,
        retry_policy=RETRY_POLICY,
    )


def failure_of(error: BaseException, step: str = "") -> Failure:
    """What an activity that gave no report comes to."""
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, ApplicationError) and cause.non_retryable:
        return Failure(code=cause.type or "internal", message=cause.message, step=step)
    return Failure(
        code="internal", message=f"The worker could not go on: {cause}. `retry` carries the run on.", step=step
    )
