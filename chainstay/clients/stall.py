"""Lets the last code before a socket ask whether the process has stalled since its call was cleared for sending."""

from collections.abc import Callable
from contextvars import ContextVar

has_stalled: ContextVar[Callable[[], bool] | None] = ContextVar("has_stalled", default=None)
