"""The commands that explore a server. CONNECTION is a connection's name, a URL or a command line."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from chainstay.cli.common import (
    asynchronous,
    connected_quietly,
    connections_option,
    flows_option,
    json_option,
    load_settings,
    say,
)
from chainstay.cli.inputs import read_json, with_pairs
from chainstay.cli.options import OutputOptions, out_option, yes_option


def _connection(command: Callable[..., None]) -> Callable[..., None]:
    return click.argument("connection")(connections_option(flows_option(command)))


@click.command()
@_connection
@json_option
@asynchronous
async def tools(connection: str, as_json: bool, **places: Path | None) -> None:
    """List a server's tools, and which would need approval.

    CONNECTION is a connection's name, a URL or a quoted command line.
    """
    from chainstay.cli.output.tools import list_tools
    from chainstay.cli.servers import Servers

    async with Servers(load_settings(**places)) as servers:
        await list_tools(servers, servers.resolved(*servers.find(connection)), as_json=as_json)


@click.command()
@_connection
@click.argument("tool")
@click.argument("pairs", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--input", "input_json", metavar="JSON", help="The arguments as JSON, or @FILE.")
@click.option("--timeout", type=click.FloatRange(0, 86400, min_open=True), metavar="SECONDS", help="Of the call.")
@yes_option
@out_option
@json_option
@asynchronous
async def call(
    connection: str,
    tool: str,
    pairs: tuple[str, ...],
    input_json: str | None,
    timeout: float | None,
    flows: Path | None,
    connections: Path | None,
    **wanted: Any,
) -> int:
    """Call one tool, under the rules that a flow's calls follow.

    CONNECTION is a connection's name, a URL or a quoted command line.
    """
    arguments = with_pairs({} if input_json is None else read_json(input_json, "--input"), pairs, str)
    settings = load_settings(flows=flows, connections=connections)
    # As a run of one step, since a pause, a rate limit and the audit all live in Temporal.
    async with connected_quietly(settings) as runs:
        from chainstay.cli.start_run import call_here

        return await call_here(runs, connection, tool, arguments, timeout, OutputOptions(**wanted))


@click.command()
@_connection
@click.option("--no-browser", is_flag=True, help="Only print the address to open.")
@asynchronous
async def login(connection: str, no_browser: bool, **places: Path | None) -> None:
    """Log in to a server with OAuth.

    CONNECTION is a connection's name or a URL.
    """
    import webbrowser

    from chainstay.cli.servers import Servers
    from chainstay.clients.mcp import oauth

    def show(url: str) -> None:
        say(f"To log in, open this address in a browser on this machine:\n{url}")
        if not no_browser:
            webbrowser.open(url)

    async with Servers(load_settings(**places)) as servers:
        resolved = servers.resolved(*servers.find(connection))
        await oauth.login(resolved.endpoint, servers.settings.private_folder(""), show)
    say(f"Logged in to {resolved.name}.")
