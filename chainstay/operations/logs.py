"""The worker's log: text or JSON lines on standard error."""

import json
import logging
import sys
from datetime import UTC, datetime


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = super().format(record)
        return json.dumps({"time": time, "level": record.levelname, "logger": record.name, "message": message})


def start_logging(log_format: str | None) -> None:
    as_json = log_format == "json" if log_format else not sys.stderr.isatty()
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    # Libraries stay at WARNING: httpx2 logs whole URLs at INFO, and a URL may hold a key.
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("chainstay").setLevel(logging.INFO)
    logging.captureWarnings(True)
