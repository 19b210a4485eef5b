"""The worker's log: text or JSON lines on standard error."""

import json
import logging
import sys
from datetime import UTC, datetime


class _JsonFormatter(logging.Formatter):
    def __init__(self, process: int | None) -> None:
        super().__init__()
        self._more = {"process": process} if process else {}

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = super().format(record)
        line = {"time": time, "level": record.levelname, "logger": record.name, "message": message}
        return json.dumps(line | self._more)


def start_logging(log_format: str | None, process: int | None = None) -> None:
    """`process` is its number, in a worker that has several."""
    as_json = log_format == "json" if log_format else not sys.stderr.isatty()
    handler = logging.StreamHandler()
    text = f"%(asctime)s %(levelname)s {f'[{process}] ' if process else ''}%(message)s"
    handler.setFormatter(_JsonFormatter(process) if as_json else logging.Formatter(text))
    # Libraries stay at WARNING: httpx2 logs whole URLs at INFO, and a URL may hold a key.
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("chainstay").setLevel(logging.INFO)
    logging.captureWarnings(True)
