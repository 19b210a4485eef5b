"""Keeps the libraries' logs out of what a command prints."""

import asyncio
import logging
from collections.abc import Callable

from temporalio import runtime as temporal_runtime


def quieten(say: Callable[[str], None]) -> None:
    """Expected failures are in the run's record, so the libraries' logs would only repeat them. Call it first."""
    telemetry = temporal_runtime.TelemetryConfig(logging=None)
    temporal_runtime.Runtime.set_default(temporal_runtime.Runtime(telemetry=telemetry), error_if_already_set=False)
    logging.basicConfig(handlers=[_Warnings(say)])
    logging.captureWarnings(True)


class _Warnings(logging.Handler):
    """Shows our own warnings, and the faults that Temporal would retry unseen, once each."""

    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__()
        self._say = say
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        expected = error is None or isinstance(error, asyncio.CancelledError) or hasattr(error, "failure")
        if record.name.startswith("chainstay"):
            text = record.getMessage()
        elif record.name.startswith("temporalio") and not expected:
            text = f"The worker met a fault, and tries again: {type(error).__name__}: {error}"
        else:
            return
        if text not in self._said:
            self._said.add(text)
            self._say(text)
