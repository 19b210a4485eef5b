"""A deployed worker, from its checks to its drain."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

from temporalio.client import Interceptor

from chainstay.engine.heartbeat import BEAT_SECONDS
from chainstay.errors import ChainstayError
from chainstay.operations.flow_log import FlowLog
from chainstay.operations.monitor import Monitor, Serving
from chainstay.operations.readiness import Readiness
from chainstay.operations.store import check_store
from chainstay.runs.control import Runs
from chainstay.worker import build_worker

log = logging.getLogger(__name__)


def interceptors(stack: ExitStack, redact: Callable[[str], str]) -> list[Interceptor]:
    """Turns tracing on, for as long as `stack` lasts, if OpenTelemetry's variables name a collector."""
    named = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if not named or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return []
    try:
        from chainstay.operations.traces import tracing
    except ModuleNotFoundError:
        message = "Sending traces needs the extra `otel`. Install chainstay[otel], or set OTEL_TRACES_EXPORTER=none."
        raise ChainstayError("invalid_input", message) from None
    return [stack.enter_context(tracing(redact))]


async def work(
    runs: Runs,
    monitor: Monitor,
    stop: asyncio.Event,
    beside: Callable[[], Coroutine[Any, Any, None]],
    announce: Callable[[], None],
    *,
    new_store: bool,
) -> None:
    """Takes work until `stop`, then finishes the calls in flight and hands back the rest.

    `beside` is begun once the worker has passed its checks, and must end by itself after `stop`. `announce` is
    called each time that the worker begins to take work.
    """
    runtime, task_queue = runs.runtime, runs.runtime.settings.task_queue
    await check_store(runs.client, runtime, task_queue, new_store=new_store)
    log.info("Flows are read from %s, and blobs kept in %s.", runtime.settings.flows.absolute(), runtime.blobs.location)
    served = FlowLog(runtime.catalog)
    await asyncio.to_thread(served.report)
    await runtime.sessions.open_pool()  # Or a backlog's first runs would pile up while the MCP SDK is imported.
    if stop.is_set():
        return
    readiness, beat = Readiness(runs.client, runtime.blobs, task_queue), timedelta(seconds=BEAT_SECONDS)
    watching = [asyncio.create_task(each.watch()) for each in (served, readiness)]
    companion = asyncio.create_task(beside())
    companion.add_done_callback(lambda _: stop.set() if not companion.cancelled() and companion.exception() else None)
    try:
        while not stop.is_set():
            async with build_worker(runs.client, task_queue, max_heartbeat_throttle_interval=beat) as worker:
                while not worker.is_running:
                    await asyncio.sleep(0.005)
                monitor.serving = Serving(runs.client, readiness)
                announce()
                # A store that has lost its `once` keys would let new runs repeat writes.
                await _first_of(stop.wait(), readiness.until_store_is(replaced=True))
                if stop.is_set():
                    monitor.serving = None
                log.info("Stopping once the calls in flight have finished.")
            if not stop.is_set():
                log.warning("The worker takes no work until its blob store is back.")
                await _first_of(stop.wait(), readiness.until_store_is(replaced=False))
    finally:
        for task in watching:
            task.cancel()
        await asyncio.wait(watching)
    await companion
    log.info("Stopped.")


async def _first_of(*waits: Coroutine[Any, Any, object]) -> None:
    tasks = [asyncio.create_task(each) for each in waits]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
