"""The HTTP port of /healthz, /readyz and /metrics."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Self

from chainstay.errors import ChainstayError

log = logging.getLogger(__name__)
Answer = tuple[int, str]
Route = Callable[[], Coroutine[Any, Any, Answer]]
LOOPBACK = "127.0.0.1"
NOT_SERVING: Answer = 503, "The worker is starting or stopping.\n"


class MonitorPort:
    """Every answer comes from the event loop, so a stuck worker gives none."""

    def __init__(self, address: str, *, health: Route, readiness: Route, metrics: Route) -> None:
        self._routes = {"/healthz": health, "/readyz": readiness, "/metrics": metrics}
        self._loop = asyncio.get_running_loop()
        self._server = _Server(address, self)
        self.address = "{}:{}".format(*self._server.socket.getsockname())

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=[0.1], name="monitor", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def announce(self, task_queue: str) -> None:
        log.info(
            "The worker is ready on the task queue %s. Health and metrics are at http://%s", task_queue, self.address
        )

    def answer(self, path: str) -> Answer:
        """Called in a request's thread."""
        if path not in self._routes:
            return 404, "There are /healthz, /readyz and /metrics.\n"
        return asyncio.run_coroutine_threadsafe(self._routes[path](), self._loop).result()


async def fetch(address: str, path: str, seconds: float) -> Answer:
    """Asks another port of this worker's. Raises OSError."""

    def get() -> Answer:
        with closing(HTTPConnection(address, timeout=seconds)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    return await asyncio.to_thread(get)


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address: str, monitor: MonitorPort) -> None:
        self.monitor = monitor
        host, _, port = address.rpartition(":")
        try:
            super().__init__((host or LOOPBACK, int(port)), _Handler)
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
