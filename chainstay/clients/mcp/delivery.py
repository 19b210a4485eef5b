"""What is known about one request. It reaches the transports, through the SDK, in a context variable."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import anyio

OnProgress = Callable[[float, float | None, str | None], None]


@dataclass(eq=False, slots=True)
class Delivery:
    on_progress: OnProgress | None = None
    has_stalled: Callable[[], bool] | None = None
    may_have_run: bool = False
    abandoned: bool = False
    _waits: set[anyio.CancelScope] = field(default_factory=set)

    @property
    def is_stale(self) -> bool:
        """Another worker may have taken the call over, so it must not be written now."""
        return self.has_stalled is not None and self.has_stalled()

    async def report(self, progress: float, total: float | None, message: str | None) -> None:
        if self.on_progress:
            self.on_progress(progress, total, message)

    @contextmanager
    def until_abandoned(self) -> Iterator[None]:
        """Leave the block early once nobody waits for the answer."""
        with anyio.CancelScope() as scope:
            if self.abandoned:
                scope.cancel()
            self._waits.add(scope)
            try:
                yield
            finally:
                self._waits.discard(scope)

    def abandon(self) -> None:
        self.abandoned = True
        for scope in self._waits:
            scope.cancel()


current: ContextVar[Delivery | None] = ContextVar("delivery", default=None)
