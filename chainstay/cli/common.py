"""What the commands share: options, output, and finding Temporal. Nothing heavy is imported until it is needed."""

import os
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec

import click

from chainstay.flow.errors import ChainstayError

if TYPE_CHECKING:
    from chainstay.activities.runtime import NodeType
    from chainstay.runs.control import Runs
    from chainstay.settings import Settings

P = ParamSpec("P")

flows_option = click.option(
    "--flows",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder of flows.  [default: flows]",
)
connections_option = click.option(
    "--connections",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The connections file.  [default: connections.yaml]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def say(text: str) -> None:
    click.echo(text, err=True)


def asynchronous(command: Callable[P, Coroutine[Any, Any, int | None]]) -> Callable[P, None]:
    """Lets a command be a coroutine. What it returns is the exit status."""

    @wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        import uvloop

        raise SystemExit(uvloop.run(command(*args, **kwargs)))

    return run


def load_settings(**given: Any) -> "Settings":
    from chainstay.settings import Settings

    return Settings.load(**given)


@asynccontextmanager
async def connected(settings: "Settings", nodes: "Sequence[NodeType]" = (), **options: Any) -> AsyncIterator["Runs"]:
    """The Temporal that its own settings name, or else the embedded one. `options` go to the client."""
    from chainstay.clients.temporal.embedded import EmbeddedServer

    with ExitStack() as stack:
        server = None if _is_configured() else stack.enter_context(EmbeddedServer(settings.private_folder(""), say))
        # These take as long as the server does to start.
        from temporalio.service import RPCError

        from chainstay.runs.control import Runs
        from chainstay.worker import ChainstayPlugin, connect

        plugin = ChainstayPlugin(settings, nodes=nodes)
        try:
            client = await connect(plugin, server.wait().address if server else None, **options)
        except RuntimeError as error:
            message = (
                f"Temporal cannot be reached. Check TEMPORAL_ADDRESS, or unset it to use the embedded one. {error}"
            )
            raise ChainstayError("connection", message) from None
        try:
            yield Runs(client)
        except RPCError as error:
            raise ChainstayError("connection", f"Temporal refused or did not answer: {error.message}") from None


def _is_configured() -> bool:
    if os.environ.get("TEMPORAL_ADDRESS"):
        return True
    from temporalio.envconfig import ClientConfig

    return "target_host" in ClientConfig.load_client_connect_config()
