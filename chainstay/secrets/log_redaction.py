"""Redacts log records as they are made. A filter would miss other libraries' loggers, and handlers added later."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any


class _Factory:
    def __init__(self, inner: Callable[..., logging.LogRecord], redact: Callable[[str], str]) -> None:
        self.inner = inner
        self.redact: Callable[[str], str] | None = redact

    def __call__(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = self.inner(*args, **kwargs)
        if self.redact:
            with suppress(TypeError, ValueError, KeyError):  # A bad format is for the handler to report.
                if (clean := self.redact(said := record.getMessage())) != said:
                    record.msg, record.args = clean, ()
            trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else record.exc_text
            if trace and (clean := self.redact(trace)) != trace:
                record.exc_info, record.exc_text = None, clean
        return record


@contextmanager
def redacted_logs(redact: Callable[[str], str]) -> Iterator[None]:
    factory = _Factory(logging.getLogRecordFactory(), redact)
    logging.setLogRecordFactory(factory)
    try:
        yield
    finally:
        factory.redact = None  # Another factory may have been put on top, and then this one has to stay.
        while isinstance(top := logging.getLogRecordFactory(), _Factory) and top.redact is None:
            logging.setLogRecordFactory(top.inner)
