"""One HTTP port for health, readiness and Prometheus metrics."""

import asyncio
import logging
import socket
import threading
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple, Self

from temporalio.client import Client
from temporalio.runtime import LogForwardingConfig, LoggingConfig, PrometheusConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError

from chainstay.engine.metrics import CALL_SECONDS, count_with
from chainstay.errors import ChainstayError
from chainstay.operations.executions import count_waiting
from chainstay.operations.readiness import Readiness

log = logging.getLogger(__name__)
Answer = tuple[int, str]
_LOOPBACK = "127.0.0.1"
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_PATIENCE = 3.0
"""How long an answer waits for Temporal or the exporter."""


class Serving(NamedTuple):
    """What the endpoints ask while the worker takes work."""

    client: Client
    readiness: Readiness


class Monitor:
    """Connect the client with `telemetry` as its runtime, and set `serving` for as long as the worker takes work."""

    def __init__(self, address: str, task_queue: str) -> None:
        self.serving: Serving | None = None
        self._task_queue = task_queue
        self._loop = asyncio.get_running_loop()
        self._server = _Server(address, self)
        self.url = "http://{}:{}".format(*self._server.socket.getsockname())
        # Temporal's exporter serves nothing but metrics, and does not tell which port it was given.
        with socket.create_server((_LOOPBACK, 0)) as probe:
            self._exporter_port = probe.getsockname()[1]
        metrics = PrometheusConfig(
            f"{_LOOPBACK}:{self._exporter_port}",
            counters_total_suffix=True,
            durations_as_seconds=True,
            histogram_bucket_overrides={CALL_SECONDS: _BUCKETS},
        )
        logs = LoggingConfig(LoggingConfig.default.filter, LogForwardingConfig(logging.getLogger("temporalio")))
        self.telemetry = Runtime(telemetry=TelemetryConfig(logging=logs, metrics=metrics))
        count_with(self.telemetry.metric_meter)
        self._waiting = self.telemetry.metric_meter.create_gauge(
            "chainstay_waiting_runs", "Runs on the task queue that wait for a person"
        )

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=[0.1], name="monitor", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path: str) -> Answer:
        """Called in a request's thread. Every answer comes from the event loop, so a stuck worker gives none."""
        route = {"/healthz": self._health, "/readyz": self._readiness, "/metrics": self._metrics}.get(path)
        if route is None:
            return 404, "There are /healthz, /readyz and /metrics.\n"
        return asyncio.run_coroutine_threadsafe(route(), self._loop).result()

    async def _health(self) -> Answer:
        return 200, "ok\n"

    async def _readiness(self) -> Answer:
        if self.serving is None:
            return 503, "The worker is starting or stopping.\n"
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
        return await asyncio.to_thread(self._exported)

    def _exported(self) -> Answer:
        with closing(HTTPConnection(_LOOPBACK, self._exporter_port, timeout=_PATIENCE)) as connection:
            connection.request("GET", "/metrics")
            response = connection.getresponse()
            return response.status, response.read().decode()


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address: str, monitor: Monitor) -> None:
        self.monitor = monitor
        host, _, port = address.rpartition(":")
        try:
            super().__init__((host or _LOOPBACK, int(port)), _Handler)
        except (OSError, ValueError, OverflowError) as error:
            message = f"Cannot serve health and metrics on {address}: {error}. Give --monitor a free PORT or HOST:PORT."
            raise ChainstayError("invalid_input", message) from None


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        status, text = self.server.monitor.answer(self.path.partition("?")[0])
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def handle(self) -> None:
        with suppress(ConnectionError):  # A prober that gave up waiting.
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)
