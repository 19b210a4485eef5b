"""`chainstay worker`."""

import asyncio
import logging
import signal
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click

from chainstay.cli.common import asynchronous, connected, connections_option, exit_status, flows_option, load_settings
from chainstay.errors import ChainstayError
from chainstay.operations.logs import start_logging

if TYPE_CHECKING:
    from temporalio.client import Interceptor

    from chainstay.engine.runtime import Runtime
    from chainstay.settings import Settings

log = logging.getLogger("chainstay.worker")


@click.command()
@flows_option
@connections_option
@click.option("--task-queue", help="The task queue to serve.  [default: chainstay]")
@click.option(
    "--monitor",
    metavar="[HOST:]PORT",
    help="Where to serve /healthz, /readyz and /metrics.  [default: a free port on loopback]",
)
@click.option("--web", metavar="[HOST:]PORT", help="Serve the console, links, webhooks and callbacks there.")
@click.option("--hooks", metavar="[HOST:]PORT", help="Serve only webhooks and callbacks there.")
@click.option("--log-format", type=click.Choice(["text", "json"]), help="[default: text at a terminal, else json]")
@click.option("--new-store", is_flag=True, help="Make this worker's blob store and keys those of the task queue.")
@asynchronous
async def worker(new_store: bool, web: str | None, hooks: str | None, **given: Any) -> int:
    """Serve every flow in a folder until stopped."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    settings = load_settings(**given)
    start_logging(settings.log_format)
    with ExitStack() as stack:
        try:
            await _serve(settings, stack, stop, web, hooks, new_store=new_store)
        except (ChainstayError, OSError) as error:
            log.error("%s", error)
            return exit_status(error.code) if isinstance(error, ChainstayError) else 1
    return 0


async def _serve(
    settings: "Settings", stack: ExitStack, stop: asyncio.Event, web: str | None, hooks: str | None, *, new_store: bool
) -> None:
    from chainstay.cli import host_console
    from chainstay.listening import url_of
    from chainstay.operations import deployed
    from chainstay.operations.monitor import Monitor
    from chainstay.secrets.log_redaction import redacted_logs

    listener = None if web is None else stack.enter_context(host_console.listen_at(web))
    public = None if hooks is None else stack.enter_context(host_console.listen_at(hooks, "--hooks"))
    if public and not (settings.hooks_url or settings.web_url):
        settings = settings.model_copy(update={"hooks_url": url_of(public)})
    settings = host_console.with_address(settings, listener) if listener else settings
    monitor = stack.enter_context(Monitor(settings.monitor, settings.task_queue))
    interceptors: list[Interceptor] = []

    def observe(runtime: "Runtime") -> None:
        stack.enter_context(redacted_logs(runtime.secrets.redact))
        interceptors.extend(deployed.interceptors(stack, runtime.secrets.redact))

    options: dict[str, Any] = {"runtime": monitor.telemetry, "interceptors": interceptors}
    async with connected(settings, say=log.info, announce=True, meanwhile=observe, **options) as runs:

        async def serve_console() -> None:
            if listener and settings.web_token:
                log.info("The console is at %s", url_of(listener))
            elif listener:
                log.warning("Links open at %s. The console is locked: set CHAINSTAY_WEB_TOKEN.", url_of(listener))
            if listener:
                await host_console.serve(runs, listener, stop, settings.web_token, settings.task_queue)

        async def serve_hooks() -> None:
            if public:
                log.info("Webhooks and callbacks are taken at %s", url_of(public))
                await host_console.serve(runs, public, stop, None, settings.task_queue, hooks_only=True)

        async def serve_ports() -> None:
            await asyncio.gather(serve_console(), serve_hooks())

        await deployed.work(runs, monitor, stop, serve_ports, new_store=new_store)
