"""`chainstay serve`."""

import asyncio
import os
import signal
import socket
from pathlib import Path

import click

from chainstay.cli.common import asynchronous, connected, connections_option, flows_option, load_settings, say


@click.command()
@flows_option
@connections_option
@click.option("--http", is_flag=True, help="Serve over HTTP instead of standard input and output.")
@click.option("--host", help="The address to listen on; any but loopback needs a token.  [default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65535), help="The port to listen on.  [default: 8765]")
@click.option("--token", envvar="CHAINSTAY_SERVE_TOKEN", show_envvar=True, help="The bearer token for HTTP clients.")
@asynchronous
async def serve(
    flows: Path | None, connections: Path | None, http: bool, host: str | None, port: int | None, token: str | None
) -> None:
    """Serve every flow in a folder as an MCP tool."""
    from chainstay.listening import url_of
    from chainstay.serving import transports

    settings = load_settings(flows=flows, connections=connections)
    if not settings.flows.is_dir():
        raise click.UsageError(f"There is no folder {settings.flows.resolve()}. Name yours with --flows.")
    token = token and token.strip()
    remote = http or host is not None or port is not None
    way_in = (
        transports.listen(host or "127.0.0.1", 8765 if port is None else port, token)
        if remote
        else transports.claim_stdout()
    )
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with connected(settings) as runs:
        from chainstay.operations.store import check_store
        from chainstay.serving.server import FlowServer
        from chainstay.serving.tools import FlowTools
        from chainstay.worker import build_worker

        tools = FlowTools(runs)
        await check_store(runs.client, runs.runtime, tools.task_queue)
        server = FlowServer(tools)
        for loaded in runs.runtime.catalog.scan().values():
            if loaded.error:
                say(f"Not served: {loaded.error.message}")
        async with build_worker(runs.client, tools.task_queue):
            announcing = asyncio.create_task(server.announce_changes())
            if isinstance(way_in, socket.socket):
                say(f"Serving {settings.flows} at {url_of(way_in)}/mcp")
                await transports.over_http(server, way_in, token, stop)
            else:
                serving = asyncio.create_task(transports.over_stdio(server, way_in))
                serving.add_done_callback(lambda _: stop.set())
                await stop.wait()
            announcing.cancel()
    if not remote:
        if not serving.done():
            os._exit(0)  # All else is closed, but the thread that reads standard input cannot be interrupted.
        serving.result()
