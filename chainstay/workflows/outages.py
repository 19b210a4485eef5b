"""Keeps trying an activity for as long as the blob store or Temporal is away."""

from collections.abc import Awaitable, Callable
from itertools import count
from typing import TypeVar

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError, FailureError
from temporalio.exceptions import TimeoutError as TemporalTimeoutError

from chainstay.protocol.names import TAKEN_OVER, UNAVAILABLE
from chainstay.protocol.record import Failure

T = TypeVar("T")
_LONGEST_PAUSE = 30.0
_MOST_LOST_ATTEMPTS = 30
"""An activity that takes its worker down every time must not do so for ever."""


class Outages:
    """The reasons for which a run is held."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._reasons: dict[object, str] = {}

    @property
    def reason(self) -> str | None:
        return next(iter(self._reasons.values()), None)

    async def outlast(
        self, attempt: Callable[[], Awaitable[T]], sleep: Callable[[float], Awaitable[None]] = workflow.sleep
    ) -> T:
        lost = 0
        try:
            for number in count():
                try:
                    return await attempt()
                except FailureError as error:
                    cause = cause_of(error)
                    kind = cause.type if isinstance(cause, ApplicationError) else None
                    if kind == UNAVAILABLE:
                        self._set(attempt, cause.message)
                    elif (
                        not (kind == TAKEN_OVER or isinstance(cause, TemporalTimeoutError))
                        or lost == _MOST_LOST_ATTEMPTS
                    ):
                        raise
                    lost += kind != UNAVAILABLE
                await sleep(min(0.25 * 2 ** min(number, 10), _LONGEST_PAUSE))
            raise AssertionError
        finally:
            self._set(attempt, None)

    def _set(self, holder: object, reason: str | None) -> None:
        before = self.reason
        if reason:
            self._reasons[holder] = reason
        else:
            self._reasons.pop(holder, None)
        if self.reason != before:
            self._on_change()


def cause_of(error: FailureError) -> FailureError:
    """A local activity raises the cause itself, and a regular one wraps it."""
    return error.cause if isinstance(error, ActivityError) and isinstance(error.cause, FailureError) else error


def failure_of(error: BaseException, step: str = "") -> Failure:
    """What an activity that gave no result comes to, or a fault in the workflow's own code."""
    cause = cause_of(error) if isinstance(error, FailureError) else error
    if isinstance(cause, ApplicationError) and cause.non_retryable:
        details = {"missing": cause.details[0]} if cause.type == "storage" and cause.details else None
        return Failure(code=cause.type or "internal", message=cause.message, step=step, details=details)
    said = cause if isinstance(cause, FailureError) else f"{type(cause).__name__}: {cause}"
    return Failure(
        code="internal", message=f"The worker could not go on: {said}. `retry` carries the run on.", step=step
    )
