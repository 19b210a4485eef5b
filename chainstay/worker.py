"""The Temporal plugin that makes a worker run flows, and the worker built from it."""

import asyncio
import contextvars
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from typing import Any

from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkerConfig

from chainstay.activities.registry import all_activities
from chainstay.activities.runtime import NodeType, Runtime
from chainstay.clients.payloads import data_converter
from chainstay.settings import Settings
from chainstay.workflows.interpreter import Interpreter

RUN_QUEUE = "chainstay.run/"
"""With the run's id, the task queue of a run that brings its own worker."""
_HOME_QUEUE = "chainstay.worker/"

TUNING: dict[str, Any] = {
    # A cancel reaches an activity with its next heartbeat.
    "max_heartbeat_throttle_interval": timedelta(milliseconds=500),
    # After a worker dies, its runs wait this long for it before another takes them.
    "sticky_queue_schedule_to_start_timeout": timedelta(seconds=1),
    # A worker that is told to stop lets its calls in flight finish, however long their steps allow.
    "graceful_shutdown_timeout": timedelta(days=1),
}
_ACTIVITY_SLOTS = 1000
"""Activities mostly wait on a server, and a paused table holds its slot."""


class ChainstayPlugin(SimplePlugin):
    """Give it to the client. Every worker on that client then runs flows too."""

    def __init__(self, settings: Settings | None = None, *, nodes: Sequence[NodeType] = ()) -> None:
        self.runtime = Runtime(settings or Settings.load(), nodes)
        self._activities = all_activities(self.runtime)
        self._running = 0
        super().__init__(
            "chainstay",
            data_converter=lambda base: data_converter(self.runtime.blobs, base),
            activities=self._activities,
            workflows=[Interpreter],
        )

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        if config["task_queue"].startswith(_HOME_QUEUE):
            return config
        config = super().configure_worker(config)
        for name in ("max_heartbeat_throttle_interval", "sticky_queue_schedule_to_start_timeout"):
            config[name] = min(config[name], TUNING[name])
        return config

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        if worker.task_queue.startswith(_HOME_QUEUE):
            return await next(worker)
        home = _HomeWorker(worker.client, self._activities)
        sessions = self.runtime.sessions
        if not self._running:
            # A run with a worker to itself needs no second queue to find it again.
            alone = worker.task_queue.startswith(RUN_QUEUE)
            sessions.home = f"{worker.task_queue if alone else home.queue}#{home.instance}"
            sessions.listen = None if alone else home.start
        self._running += 1
        try:
            return await next(worker)
        finally:
            self._running -= 1
            await home.stop()
            if not self._running:
                await self.runtime.close()


class _HomeWorker:
    """Polls a queue of this process's own, once a run keeps its MCP sessions here."""

    def __init__(self, client: Client, activities: Sequence[Callable[..., Any]]) -> None:
        self.instance = f"{socket.gethostname()}-{os.getpid()}-{os.urandom(3).hex()}"
        self.queue = _HOME_QUEUE + self.instance
        self._client = client
        self._activities = activities
        self._worker: Worker | None = None
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        if self._worker is None:
            self._worker = build_worker(self._client, self.queue, activities=self._activities)
            self._task = contextvars.Context().run(asyncio.create_task, self._worker.run())

    async def stop(self) -> None:
        if self._worker and self._task:
            await self._worker.shutdown()
            await self._task


async def connect(plugin: ChainstayPlugin, address: str | None = None, **options: Any) -> Client:
    """A client with the plugin, for the server that Temporal's own settings name, or else the one at `address`."""
    config: dict[str, Any] = {"target_host": address or "127.0.0.1:7233", **ClientConfig.load_client_connect_config()}
    return await Client.connect(**config, plugins=[plugin], **options)


def build_worker(client: Client, task_queue: str, **options: Any) -> Worker:
    return Worker(client, task_queue=task_queue, max_concurrent_activities=_ACTIVITY_SLOTS, **TUNING, **options)
