"""The Temporal plugin that makes a worker run flows, and the worker built from it."""

import asyncio
import contextvars
import gc
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from typing import Any, Final

from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.envconfig import ClientConfig
from temporalio.plugin import SimplePlugin
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker, WorkerConfig

from chainstay.activities.registry import PREPARES, all_activities
from chainstay.clients.throttling import PatientPlugin
from chainstay.connections.new_logins import watch_logins
from chainstay.engine.admission import MOST_ACTIVITIES, MOST_WORKFLOW_TASKS
from chainstay.engine.call import NodeType
from chainstay.engine.heartbeat import worker_throttle
from chainstay.engine.runtime import Runtime, current_runtime
from chainstay.engine.terminated_runs import watch_terminations
from chainstay.protocol.limiter import LIMITER
from chainstay.secrets.log_redaction import redacted_logs
from chainstay.settings import Settings
from chainstay.storage.payloads import data_converter
from chainstay.upgrade.open_runs import upgrade_open_runs
from chainstay.workflows.interpreter import Interpreter
from chainstay.workflows.limiter import Limiter

RUN_QUEUE = "chainstay.run/"
"""With the run's id, the task queue of a run that brings its own worker."""
_SESSION_QUEUE = "chainstay.worker/"
_OBJECTS_PER_COLLECTION = 10_000
_THROTTLE: Final = "max_heartbeat_throttle_interval"
_STICKY_TIMEOUT: Final = "sticky_queue_schedule_to_start_timeout"

TUNING: dict[str, Any] = {
    # Heartbeats carry progress out and a cancel in. A deployed worker, which nobody watches, sends fewer.
    _THROTTLE: timedelta(milliseconds=500),
    # After a worker dies, its runs wait this long for it before another takes them.
    _STICKY_TIMEOUT: timedelta(seconds=1),
    # Each open poll of a stalled worker swallows one retry.
    "activity_task_poller_behavior": PollerBehaviorSimpleMaximum(2),
    # A worker that is told to stop lets its calls in flight finish, however long their steps allow.
    "graceful_shutdown_timeout": timedelta(days=1),
}
_UNPACED = {"max_concurrent_activities": MOST_ACTIVITIES, "max_concurrent_workflow_tasks": MOST_WORKFLOW_TASKS}


class ChainstayPlugin(SimplePlugin):
    """Give it to the client. Every worker on that client then runs flows too."""

    def __init__(self, settings: Settings | None = None, *, nodes: Sequence[NodeType] = ()) -> None:
        self.runtime = Runtime(settings or Settings.load(), {node.spec: node.prepare for node in nodes})
        self._activities = all_activities(nodes)
        self.runtime.own_prepares = PREPARES
        self._running = 0
        self._side_workers: list[_SideWorker] = []
        super().__init__(
            "chainstay",
            data_converter=lambda base: data_converter(self.runtime.blobs, base),
            activities=self._activities,
            workflows=[Interpreter],
        )

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        if config["task_queue"].startswith(_SESSION_QUEUE):
            return config
        config = super().configure_worker(config)
        config[_STICKY_TIMEOUT] = min(config[_STICKY_TIMEOUT], TUNING[_STICKY_TIMEOUT])
        return config

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        current_runtime.set(self.runtime)
        worker_throttle.set(worker.config(active_config=True)[_THROTTLE].total_seconds())
        if worker.task_queue.startswith(_SESSION_QUEUE):
            return await next(worker)
        if not self._running:
            self._side_workers = self._offer_side_workers(worker)
            _collect_less_often()
            self._watching = asyncio.create_task(self.runtime.stalls.run())
        self._running += 1
        # The command that brings a run's own worker back also tells the run to try again.
        catch_up = not worker.task_queue.startswith(RUN_QUEUE)
        watches = [watch_logins(worker.client, self.runtime.settings, worker.task_queue, catch_up=catch_up)]
        if catch_up:  # A run's own worker ends with it.
            watches.append(watch_terminations(worker.client, self.runtime, worker.task_queue))
        watching = [asyncio.create_task(each) for each in watches]
        with redacted_logs(self.runtime.secrets.redact):
            try:
                await upgrade_open_runs(worker.client, self.runtime, worker.task_queue)
                return await next(worker)
            finally:
                for task in watching:
                    task.cancel()
                self._running -= 1
                if not self._running:
                    self._watching.cancel()
                    await self.runtime.rate_limits.close()
                    await asyncio.gather(*(side.stop() for side in self._side_workers))
                    await self.runtime.close()

    def _offer_side_workers(self, worker: Worker) -> "list[_SideWorker]":
        instance = f"{socket.gethostname()}-{os.getpid()}-{os.urandom(3).hex()}"
        beats = {_THROTTLE: worker.config(active_config=True)[_THROTTLE]}
        sessions = _SideWorker(
            lambda: build_worker(worker.client, _SESSION_QUEUE + instance, activities=self._activities, **beats)
        )
        limiters = _SideWorker(lambda: build_worker(_plain(worker.client), LIMITER, workflows=[Limiter]))
        # A run with a worker to itself needs no second queue to find its sessions again.
        alone = worker.task_queue.startswith(RUN_QUEUE)
        self.runtime.sessions.address = f"{worker.task_queue if alone else _SESSION_QUEUE + instance}#{instance}"
        self.runtime.sessions.listen = None if alone else sessions.start
        self.runtime.rate_limits.join_limiters = limiters.client
        return [sessions, limiters]


class _SideWorker:
    """Polls one more task queue, from the moment that something first needs it."""

    def __init__(self, build: Callable[[], Worker]) -> None:
        self._build = build
        self._started: tuple[Worker, asyncio.Task[None]] | None = None

    async def start(self) -> None:
        await self.client()

    async def client(self) -> Client:
        if self._started is None:
            outside = contextvars.Context()  # Or it would inherit the activity that needed it.
            worker = outside.run(self._build)
            self._started = (worker, asyncio.create_task(worker.run(), context=outside))
        return self._started[0].client

    async def stop(self) -> None:
        if self._started:
            worker, running = self._started
            await asyncio.gather(worker.shutdown(), running)


def _collect_less_often() -> None:
    """By default the calls in flight outlive two collections. That brings on full ones, which stop the process."""
    if 0 < gc.get_threshold()[0] < _OBJECTS_PER_COLLECTION:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)


def _plain(client: Client) -> Client:
    """Limiters hold only times, and are shared by workers whose keys and blob stores may differ."""
    return Client(client.service_client, namespace=client.namespace, data_converter=pydantic_data_converter)


async def connect(plugin: ChainstayPlugin, address: str | None = None, **options: Any) -> Client:
    """A client with the plugin, for the server that Temporal's own settings name, or else the one at `address`."""
    config: dict[str, Any] = {"target_host": address or "127.0.0.1:7233", **ClientConfig.load_client_connect_config()}
    return await Client.connect(**config, plugins=[plugin, PatientPlugin()], **options)


def build_worker(client: Client, task_queue: str, **options: Any) -> Worker:
    """Only a queue that new runs come by is paced. The others bring work for runs that have begun."""
    plugin = next((each for each in client.config()["plugins"] if isinstance(each, ChainstayPlugin)), None)
    paced = plugin and not task_queue.startswith((RUN_QUEUE, _SESSION_QUEUE))
    slots: dict[str, Any] = {"tuner": plugin.runtime.admission.tuner()} if plugin and paced else _UNPACED
    return Worker(client, task_queue=task_queue, **TUNING | slots | options)
