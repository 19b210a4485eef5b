"""Lets the code at the socket hold a write back if the process has stood still since the write was entered in the
journal.
"""

from collections.abc import Callable
from contextvars import ContextVar

has_stalled: ContextVar[Callable[[], bool] | None] = ContextVar("has_stalled", default=None)
