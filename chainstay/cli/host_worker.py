"""Puts a deployed worker together, in this process or in several. Nothing heavy is imported until it works."""

import asyncio
import logging
import signal
import socket
import sys
from collections.abc import Coroutine
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import uvloop

from chainstay.cli import host_console
from chainstay.cli.common import connected, exit_status
from chainstay.errors import ChainstayError
from chainstay.listening import url_of
from chainstay.operations.logs import start_logging
from chainstay.operations.process_links import Link, Member
from chainstay.operations.supervisor import Seat, Supervisor
from chainstay.settings import Settings

if TYPE_CHECKING:
    from temporalio.client import Interceptor

    from chainstay.engine.runtime import Runtime
    from chainstay.runs.control import Runs

log = logging.getLogger("chainstay.worker")


class _Ports(NamedTuple):
    """Every process of a worker takes requests from the same sockets."""

    web: socket.socket | None
    hooks: socket.socket | None

    def close(self) -> None:
        for port in filter(None, self):
            port.close()


async def host(settings: Settings, web: str | None, hooks: str | None, processes: int, *, new_store: bool) -> int:
    """Gives the exit status, once it has been told to stop and has drained."""
    start_logging(settings.log_format)
    return await _reported(_host(settings, web, hooks, processes, new_store))


async def _host(settings: Settings, web: str | None, hooks: str | None, processes: int, new_store: bool) -> int:
    stop = _stop_on_signals()
    ports = _Ports(
        None if web is None else host_console.listen_at(web),
        None if hooks is None else host_console.listen_at(hooks, "--hooks"),
    )
    if ports.hooks and not (settings.hooks_url or settings.web_url):
        settings = settings.model_copy(update={"hooks_url": url_of(ports.hooks)})
    if ports.web:
        settings = host_console.with_address(settings, ports.web)
    _announce(settings, ports)
    if processes == 1:
        return await _work(settings, ports, stop, new_store)
    stopping = asyncio.create_task(stop.wait())
    stopping.add_done_callback(lambda _: ports.close())  # Or new requests would hang until the drain has ended.
    supervisor = Supervisor(processes, partial(_run_process, settings, ports, new_store), stop)
    return await supervisor.run(settings.monitor, settings.task_queue)


def _announce(settings: Settings, ports: _Ports) -> None:
    if ports.web and settings.web_token:
        log.info("The console is at %s", url_of(ports.web))
    elif ports.web:
        log.warning("Links open at %s. The console is locked: set CHAINSTAY_WEB_TOKEN.", url_of(ports.web))
    if ports.hooks:
        log.info("Webhooks and callbacks are taken at %s", url_of(ports.hooks))


def _run_process(settings: Settings, ports: _Ports, new_store: bool, seat: Seat) -> None:
    """The whole life of one process of several."""
    for inherited in filter(None, (*ports, seat.link)):
        inherited.set_inheritable(False)  # Or its stdio servers would have them too.
    start_logging(settings.log_format, seat.number)
    if seat.number > 1:
        logging.getLogger("chainstay.operations.flow_log").disabled = True
    settings = settings.model_copy(update={"monitor": "0"})

    async def work() -> int:
        return await _work(settings, ports, _stop_on_signals(), new_store and seat.is_first, seat)

    sys.exit(uvloop.run(_reported(work())))


async def _work(
    settings: Settings, ports: _Ports, stop: asyncio.Event, new_store: bool, seat: Seat | None = None
) -> int:
    from chainstay.operations import deployed
    from chainstay.operations.monitor import Monitor
    from chainstay.secrets.log_redaction import redacted_logs

    member = seat and Member(await Link.over(seat.link))
    interceptors: list[Interceptor] = []

    def prepare(runtime: "Runtime") -> None:
        stack.enter_context(redacted_logs(runtime.secrets.redact))
        interceptors.extend(deployed.interceptors(stack, runtime.secrets.redact))
        if member:
            runtime.concurrency.ask, runtime.rate_limits.share_hold = member.ask, member.hold
            listening = asyncio.create_task(member.listen(runtime.rate_limits.hold_until))
            listening.add_done_callback(lambda _: stop.set())
            stack.callback(listening.cancel)

    with ExitStack() as stack:
        monitor = Monitor(settings.monitor, settings.task_queue, {"process": str(seat.number)} if seat else {})
        port = stack.enter_context(monitor.port)
        announce = partial(member.ready, port.address) if member else partial(port.announce, settings.task_queue)
        options: dict[str, Any] = {"runtime": monitor.telemetry, "interceptors": interceptors}
        async with connected(
            settings, say=log.info, announce=not seat or seat.is_first, meanwhile=prepare, **options
        ) as runs:
            await deployed.work(runs, monitor, stop, partial(_serve, runs, ports, stop), announce, new_store=new_store)
    return 0


async def _serve(runs: "Runs", ports: _Ports, stop: asyncio.Event) -> None:
    settings, serving = runs.runtime.settings, []
    if ports.web:
        serving.append(host_console.serve(runs, ports.web, stop, settings.web_token, settings.task_queue))
    if ports.hooks:
        serving.append(host_console.serve(runs, ports.hooks, stop, None, settings.task_queue, hooks_only=True))
    await asyncio.gather(*serving)


def _stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def _reported(work: Coroutine[Any, Any, int]) -> int:
    try:
        return await work
    except (ChainstayError, OSError) as error:
        log.error("%s", error)
        return exit_status(error.code) if isinstance(error, ChainstayError) else 1
