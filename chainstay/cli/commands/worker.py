"""`chainstay worker`."""

from typing import Any

import click

from chainstay.cli.common import asynchronous, connections_option, flows_option, load_settings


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
@click.option(
    "--processes", type=click.IntRange(1, 256), default=1, metavar="N", help="Work in N processes, for as many cores."
)
@click.option("--log-format", type=click.Choice(["text", "json"]), help="[default: text at a terminal, else json]")
@click.option("--new-store", is_flag=True, help="Make this worker's blob store and keys those of the task queue.")
@asynchronous
async def worker(new_store: bool, web: str | None, hooks: str | None, processes: int, **given: Any) -> int:
    """Serve every flow in a folder until stopped."""
    from chainstay.cli.host_worker import host

    return await host(load_settings(**given), web, hooks, processes, new_store=new_store)
