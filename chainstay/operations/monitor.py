"""One process's health, readiness and Prometheus metrics."""

import asyncio
import logging
import socket
from typing import NamedTuple

from temporalio.client import Client
from temporalio.runtime import LogForwardingConfig, LoggingConfig, PrometheusConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError

from chainstay.engine.metrics import CALL_SECONDS, count_with
from chainstay.operations.executions import count_waiting
from chainstay.operations.monitor_port import LOOPBACK, NOT_SERVING, Answer, MonitorPort, fetch
from chainstay.operations.readiness import Readiness

log = logging.getLogger(__name__)
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_PATIENCE = 3.0
"""How long an answer waits for Temporal or the exporter."""


class Serving(NamedTuple):
    """What the endpoints ask while the worker takes work."""

    client: Client
    readiness: Readiness


class Monitor:
    """Connect the client with `telemetry` as its runtime, and set `serving` for as long as the worker takes work."""

    def __init__(self, address: str, task_queue: str, labels: dict[str, str]) -> None:
        self.serving: Serving | None = None
        self._task_queue = task_queue
        self.port = MonitorPort(address, health=self._health, readiness=self._readiness, metrics=self._metrics)
        # Temporal's exporter serves nothing but metrics, and does not tell which port it was given.
        with socket.create_server((LOOPBACK, 0)) as probe:
            self._exporter = f"{LOOPBACK}:{probe.getsockname()[1]}"
        metrics = PrometheusConfig(
            self._exporter,
            counters_total_suffix=True,
            durations_as_seconds=True,
            histogram_bucket_overrides={CALL_SECONDS: _BUCKETS},
        )
        logs = LoggingConfig(LoggingConfig.default.filter, LogForwardingConfig(logging.getLogger("temporalio")))
        self.telemetry = Runtime(telemetry=TelemetryConfig(logging=logs, metrics=metrics, global_tags=labels))
        count_with(self.telemetry.metric_meter)
        self._waiting = self.telemetry.metric_meter.create_gauge(
            "chainstay_waiting_runs", "Runs on the task queue that wait for a person"
        )

    async def _health(self) -> Answer:
        return 200, "ok\n"

    async def _readiness(self) -> Answer:
        if self.serving is None:
            return NOT_SERVING
        if problems := await self.serving.readiness.problems():
            return 503, "".join(f"{problem}\n" for problem in problems)
        return 200, "ready\n"

    async def _metrics(self) -> Answer:
        if self.serving:
            # Asked of Temporal, not counted here, so that it is right after a restart.
            try:
                count = await asyncio.wait_for(count_waiting(self.serving.client, self._task_queue), _PATIENCE)
                self._waiting.set(count, {"task_queue": self._task_queue})
            except (RPCError, OSError) as error:
                log.warning("The waiting runs could not be counted: %r", error)
        return await fetch(self._exporter, "/metrics", _PATIENCE)
