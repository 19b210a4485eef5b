"""`worker --processes`: starts the processes, replaces one that dies, stops them, and answers probes for them all."""

import asyncio
import logging
import multiprocessing
import re
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from chainstay.operations.monitor_port import NOT_SERVING, Answer, MonitorPort, fetch
from chainstay.operations.process_links import Hub, Link

log = logging.getLogger(__name__)
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_READY_SECONDS = 0.9
"""Kubernetes gives a probe one second by default."""
_PATIENCE = 8.0


class Seat(NamedTuple):
    """What one process is started with."""

    number: int
    link: socket.socket
    is_first: bool
    """No process of this worker has been ready yet."""


class Supervisor:
    def __init__(self, count: int, work: Callable[[Seat], None], stop: asyncio.Event) -> None:
        """`work` is pickled, and called in each process. It must drain and end on SIGTERM."""
        self._work = work
        self._stop = stop
        self._hub = Hub()
        self._came_up = {number: asyncio.Event() for number in range(1, count + 1)}
        self._monitors: dict[int, str] = {}
        """The address of each process that is ready."""
        self._status = 0

    async def run(self, monitor: str, task_queue: str) -> int:
        """Gives the exit status, once every process has ended."""
        with MonitorPort(monitor, health=self._health, readiness=self._readiness, metrics=self._metrics) as port:
            announcing = asyncio.create_task(self._announce(port, task_queue))
            try:
                await asyncio.gather(*map(self._keep, self._came_up))
            finally:
                announcing.cancel()
                self._stop.set()
        return self._status

    async def _announce(self, port: MonitorPort, task_queue: str) -> None:
        for came_up in self._came_up.values():
            await came_up.wait()
        port.announce(task_queue)

    async def _keep(self, number: int) -> None:
        # The first starts alone, so that a wrong setting is reported once and a new store is marked once.
        while number > 1 and not (self._came_up[1].is_set() or self._stop.is_set()):
            await asyncio.sleep(0.02)
        pause = _FIRST_PAUSE
        while not self._stop.is_set():
            status, was_ready = await self._run_process(number)
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            if self._stop.is_set():
                if was_ready and status:
                    log.error("Process %d %s.", number, how)
                    self._status = self._status or 1
            elif not self._came_up[number].is_set():
                log.error("Process %d %s before it was ready, so the worker stops.", number, how)
                self._status = max(status, 1)
                self._stop.set()
            else:
                pause = _FIRST_PAUSE if was_ready else min(2 * pause, _LONGEST_PAUSE)
                log.error("Process %d %s. Another starts in %g s.", number, how, pause)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._stop.wait(), pause)

    async def _run_process(self, number: int) -> tuple[int, bool]:
        """Its exit status, and whether it got as far as taking work."""

        def on_ready(address: str) -> None:
            self._monitors[number] = address
            self._came_up[number].set()

        ours, theirs = socket.socketpair()
        seat = Seat(number, theirs, is_first=not self._came_up[1].is_set())
        process = multiprocessing.get_context("spawn").Process(target=self._work, args=[seat])
        with theirs:
            process.start()
        stopping = asyncio.create_task(self._stop.wait())
        stopping.add_done_callback(lambda _: process.terminate())  # This does nothing once it has ended.
        await self._hub.serve(await Link.over(ours), on_ready)
        was_ready = self._monitors.pop(number, None) is not None
        while (status := process.exitcode) is None:
            await asyncio.sleep(0.01)
        stopping.cancel()
        return status, was_ready

    async def _health(self) -> Answer:
        return _problems(await self._ask_all("/healthz", _PATIENCE)) or (200, "ok\n")

    async def _readiness(self) -> Answer:
        """While one process is being replaced, the others take its work and its requests."""
        answers = await self._ask_all("/readyz", _READY_SECONDS)
        if self._stop.is_set() or not answers or not all(each.is_set() for each in self._came_up.values()):
            return NOT_SERVING
        return _problems(answers) or (200, "ready\n")

    async def _metrics(self) -> Answer:
        return 200, _merged(text for status, text in await self._ask_all("/metrics", _PATIENCE) if status == 200)

    async def _ask_all(self, path: str, seconds: float) -> list[Answer]:
        async def ask(number: int, address: str) -> Answer | None:
            try:
                return await fetch(address, path, seconds)
            except ConnectionError:  # It has just ended.
                return None
            except OSError:
                return 503, f"Process {number} does not answer.\n"

        return [each for each in await asyncio.gather(*(ask(*each) for each in self._monitors.items())) if each]


def _problems(answers: list[Answer]) -> Answer | None:
    said = "".join(dict.fromkeys(text for status, text in answers if status != 200))
    return (503, said) if said else None


def _merged(pages: Iterable[str]) -> str:
    """Prometheus wants each metric's samples together, under one heading. The label `process` tells them apart."""
    metrics: dict[str, dict[str, None]] = defaultdict(dict)
    for page in pages:
        name = ""
        for line in filter(None, page.split("\n")):
            if heading := re.match(r"# (?:HELP|TYPE) (\S+)", line):
                name = heading[1]
            metrics[name][f"{line}\n"] = None
    return "".join(line for lines in metrics.values() for line in lines)
