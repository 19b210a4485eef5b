"""`chainstay worker`."""

import asyncio
import logging
import signal
from pathlib import Path

import click

from chainstay.cli.common import asynchronous, connected, connections_option, flows_option, load_settings

log = logging.getLogger("chainstay.worker")


@click.command()
@flows_option
@connections_option
@click.option("--task-queue", help="The task queue to serve.  [default: chainstay]")
@asynchronous
async def worker(flows: Path | None, connections: Path | None, task_queue: str | None) -> None:
    """Serve every flow in a folder until stopped."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("chainstay").setLevel(logging.INFO)
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    settings = load_settings(flows=flows, connections=connections, task_queue=task_queue)
    async with connected(settings) as runs:
        from chainstay.worker import build_worker

        async with build_worker(runs.client, settings.task_queue) as running:
            while not running.is_running:
                await asyncio.sleep(0.01)
            log.info("The worker is ready on the task queue %s.", settings.task_queue)
            await stop.wait()
