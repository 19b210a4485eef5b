"""What is known about one request. It reaches the transports, through the SDK, in a context variable."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import anyio

from chainstay.clients.mcp.messages import Unparsed
from chainstay.clients.memory import Holder

OnProgress = Callable[[float, float | None, str | None], None]


@dataclass(eq=False, slots=True)
class Delivery:
    on_progress: OnProgress | None = None
    has_stalled: Callable[[], bool] | None = None
    read_only: bool = False
    holder: Holder | None = None
    """Makes a large reply wait for memory."""
    id: int | None = None
    may_have_run: bool = False
    began: bool = False
    """The server has reported progress, so no error of its can mean that the call did not run."""
    reply: dict[str, Any] | Unparsed | Exception | None = None
    reply_headers: Mapping[str, str] | None = None
    abandoned: bool = False
    _waits: set[anyio.CancelScope] = field(default_factory=set)

    @property
    def is_stale(self) -> bool:
        """Another worker may have taken the call over, so it must not be written now."""
        return self.has_stalled is not None and self.has_stalled()

    async def report(self, progress: float, total: float | None, message: str | None) -> None:
        self.began = True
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
