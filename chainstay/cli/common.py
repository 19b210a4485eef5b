"""What the commands share: options, output, and finding Temporal. Nothing heavy is imported until it is needed."""

import gc
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec

import click

from chainstay.errors import ChainstayError
from chainstay.words import counted as counted
from chainstay.words import printable as printable

if TYPE_CHECKING:
    from chainstay.engine.call import NodeType
    from chainstay.engine.runtime import Runtime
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
    click.echo(printable(text), err=True)


def at_terminal() -> bool:
    """Whether there is a person to ask."""
    return os.isatty(0) and os.isatty(2)


def exit_status(code: str) -> int:
    return 2 if code in ("invalid_flow", "invalid_input") else 1


def asynchronous(command: Callable[P, Coroutine[Any, Any, int | None]]) -> Callable[P, None]:
    """Lets a command be a coroutine. What it returns is the exit status."""

    @wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        import uvloop

        raise SystemExit(uvloop.run(command(*args, **kwargs)))

    return run


def load_settings(**given: Any) -> "Settings":
    from chainstay.settings import Settings, load_env_file

    settings = Settings.load(**given)
    return Settings.load(**given) if load_env_file(settings.connections) else settings


@asynccontextmanager
async def connected(
    settings: "Settings",
    nodes: "Sequence[NodeType]" = (),
    *,
    say: Callable[[str], None] = say,
    announce: bool = False,
    meanwhile: "Callable[[Runtime], object] | None" = None,
    **options: Any,
) -> AsyncIterator["Runs"]:
    """The Temporal that its own settings name, or else the embedded one. `options` go to the client.

    `meanwhile` is called before connecting, while the embedded server starts. `announce` says where that server is.
    """
    from chainstay.dev_server.embedded import EmbeddedServer

    with ExitStack() as stack:
        server = None if is_configured() else stack.enter_context(EmbeddedServer(settings.private_folder(""), say))
        # These take as long as the server does to start.
        with _uncollected():
            from temporalio.service import RPCError

            from chainstay.runs.control import Runs
            from chainstay.worker import ChainstayPlugin, connect

        plugin = ChainstayPlugin(settings, nodes=nodes)
        if meanwhile:
            meanwhile(plugin.runtime)
        try:
            if server and announce:
                server.announce()
            client = await connect(plugin, server.wait().address if server else None, **options)
        except RuntimeError as error:
            message = (
                f"Temporal cannot be reached. Check TEMPORAL_ADDRESS, or unset it to use the embedded one. {error}"
            )
            raise ChainstayError("connection", message) from None
        try:
            runs = Runs(client)
            if client.namespace != "default":
                await runs.check_namespace()
            yield runs
        except RPCError as error:
            raise ChainstayError("connection", f"Temporal refused or did not answer: {error.message}") from None


def is_configured() -> bool:
    # Importing the SDK to ask would hold up the embedded server, so first see whether it has a file to read.
    folders = (os.environ.get("XDG_CONFIG_HOME"), Path.home() / ".config", Path.home() / "Library/Application Support")
    files = (Path(folder, "temporalio/temporal.toml") for folder in folders if folder)
    if not (os.environ.keys() & {"TEMPORAL_CONFIG_FILE", "TEMPORAL_PROFILE"} or any(map(os.path.exists, files))):
        return bool(os.environ.get("TEMPORAL_ADDRESS"))
    from temporalio.envconfig import ClientConfig

    try:
        return "target_host" in ClientConfig.load_client_connect_config()
    except Exception as error:  # The SDK does not export its ConfigError.
        raise ChainstayError("invalid_input", f"Temporal's own settings cannot be read: {error}") from None


@asynccontextmanager
async def connected_quietly(
    settings: "Settings | None" = None, meanwhile: "Callable[[Runtime], object] | None" = None
) -> AsyncIterator["Runs"]:
    """As `connected`, for a command that a person reads and that keeps no log."""

    def prepare(runtime: "Runtime") -> None:
        from chainstay.cli.quiet_logs import quieten

        quieten(say)
        if meanwhile:
            meanwhile(runtime)

    async with connected(settings or load_settings(), meanwhile=prepare) as runs:
        yield runs


@contextmanager
def _uncollected() -> Iterator[None]:
    """Imports make many objects and no garbage, so collecting during them, or over them later, only costs time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
