"""A flow under way, as the walk sees it: its state, and what it asks of whoever runs it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from typing import Any, TypeVar

from chainstay.protocol.record import Failure, Usage, add_counts, total_tokens
from chainstay.protocol.state import State

T = TypeVar("T")


class StoppedError(Exception):
    """The run is ending, so nothing more starts."""


class ParkedError(Exception):
    """A branch must wait, and holds nothing meanwhile. It is later walked again from the top."""


class FlowRun(ABC):
    """The state of a run, of a sub-flow, or of one row's steps."""

    def __init__(self, state: State) -> None:
        assert state.tuning
        self.state = state
        self.tuning = state.tuning
        self.failure: Failure | None = None
        self.running_steps = 0
        self.changed: set[str] = set(state.steps)
        """The steps that the memo is behind on."""
        self._handles: list[asyncio.Future[Any]] = []

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    async def checkpoint(self) -> None:
        """Comes before anything is started."""

    @abstractmethod
    async def sleep(self, key: str, seconds: float) -> None:
        """A wait that keeps its end when the flow is walked again."""

    @abstractmethod
    async def local(self, name: str, message: Any, result: type[T], summary: str | None = None) -> T:
        """Runs one of the small activities around the steps."""

    @abstractmethod
    def fault(self, error: Exception, step: str) -> None:
        """Takes what a step has raised, which is no failure of its call."""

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

    def forget(self, key: str) -> None:
        """Drops what is kept for a unit that has ended, and for those inside it."""
        for kept in (self.state.units, self.state.timers):
            for name in [name for name in kept if name == key or name.startswith(f"{key}/")]:
                del kept[name]

    async def together(self, *work: Awaitable[T]) -> list[T]:
        """Runs things side by side, and leaves none of them running."""
        if len(work) == 1:
            return [await work[0]]
        results = await asyncio.gather(*work, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results  # type: ignore[return-value]
