"""`chainstay ui`."""

import asyncio
import json
import os
import secrets
import signal
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import urlencode

import click

from chainstay.cli.common import (
    asynchronous,
    connected_quietly,
    connections_option,
    flows_option,
    is_configured,
    json_option,
    load_settings,
    say,
)
from chainstay.cli.options import user


@click.command()
@flows_option
@connections_option
@click.option("--port", type=click.IntRange(0, 65535), help="The port on loopback.  [default: 8240, or any if taken]")
@json_option
@asynchronous
async def ui(flows: Path | None, connections: Path | None, port: int | None, as_json: bool) -> None:
    """Serve the web console on this machine, until Ctrl-C."""
    from chainstay.cli import host_console
    from chainstay.dev_server.embedded import EmbeddedServer
    from chainstay.listening import url_of

    inherited = dict(os.environ)
    settings = load_settings(flows=flows, connections=connections)
    listener = host_console.listen_locally(port)
    settings = host_console.with_address(settings, listener)
    token = settings.web_token or secrets.token_urlsafe(24)
    stop = asyncio.Event()
    async with connected_quietly(settings) as runs, AsyncExitStack() as stack:
        from chainstay.operations.store import check_store
        from chainstay.runs.hosts import own_queue
        from chainstay.runs.resumer import Resumer
        from chainstay.worker import build_worker

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, _interrupt, stop, number)
        embedded = None if is_configured() else stack.enter_context(EmbeddedServer(settings.private_folder(""), say))
        temporal_ui = embedded.wait().ui_url if embedded else None
        runs.runtime.secrets.keep(token)
        queue = own_queue(settings, "ui", runs.runtime.blobs.location)
        await check_store(runs.client, runs.runtime, queue)
        await stack.enter_async_context(build_worker(runs.client, queue))
        resumer = Resumer(runs, host_console.environment_for_runs(inherited, settings))
        stack.push_async_callback(resumer.close)
        await resumer.take_up()
        address = f"{url_of(listener)}/?{urlencode({'token': token, 'name': user()})}"
        found = {"console": address, "address": runs.client.service_client.config.target_host, "ui": temporal_ui}
        click.echo(json.dumps(found) if as_json else address)
        say("That address opens the console, signed in. It stays up until you press Ctrl-C.")
        if embedded:
            embedded.announce()
        await host_console.serve(runs, listener, stop, token, queue, resumer, temporal_ui)


def _interrupt(stop: asyncio.Event, number: int) -> None:
    if stop.is_set():
        os._exit(128 + number)
    say("Stopping once the calls in flight have finished. Ctrl-C again quits at once.")
    stop.set()
