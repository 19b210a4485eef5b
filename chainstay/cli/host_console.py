"""Puts the console on a port, for `ui` and `worker --web`. Nothing heavy is imported until it is served."""

import asyncio
import os
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from chainstay.errors import ChainstayError
from chainstay.listening import open_port, serve_until, url_of
from chainstay.settings import WEB_PORT, Settings

if TYPE_CHECKING:
    from chainstay.runs.control import Runs
    from chainstay.runs.resumer import Resumer

_LOOPBACK = "127.0.0.1"


def listen_locally(port: int | None) -> socket.socket:
    if port is None:
        with suppress(ChainstayError):
            return open_port(_LOOPBACK, WEB_PORT, "")
    return open_port(_LOOPBACK, port or 0, "Choose another --port.")


def listen_at(address: str, option: str = "--web") -> socket.socket:
    host, _, port = address.rpartition(":")
    if not (port.isascii() and port.isdecimal() and int(port[:6]) < 65536):
        raise ChainstayError("invalid_input", f"{option} takes PORT or HOST:PORT, not {address!r}.")
    return open_port(host.strip("[]") or _LOOPBACK, int(port), f"Give {option} a free PORT or HOST:PORT.")


def with_address(settings: Settings, listener: socket.socket) -> Settings:
    """Links lead to this console, unless another address is set."""
    return settings.model_copy(update={"web_url": settings.web_url or url_of(listener)})


def environment_for_runs(inherited: dict[str, str], settings: Settings) -> dict[str, str]:
    """A run from another folder has its own `.env`. From ours it takes only what finds Temporal and the store."""
    shared = {name: value for name, value in os.environ.items() if name.startswith(("TEMPORAL_", "CHAINSTAY_"))}
    shared |= {"CHAINSTAY_HOME": str(settings.private_folder("")), "CHAINSTAY_WEB_URL": settings.web_url or ""}
    if settings.blobs and "://" not in settings.blobs:
        shared["CHAINSTAY_BLOBS"] = str(Path(settings.blobs).expanduser().absolute())
    return inherited | shared


async def serve(
    runs: "Runs",
    listener: socket.socket,
    stop: asyncio.Event,
    token: str | None,
    task_queue: str,
    resumer: "Resumer | None" = None,
    temporal_ui: str | None = None,
    *,
    hooks_only: bool = False,
) -> None:
    from chainstay.cli.check_flow import find_problems
    from chainstay.cli.servers import Servers
    from chainstay.web.app import build_app, build_hooks_app
    from chainstay.web.console import Console

    check = partial(find_problems, Servers(runs.runtime.settings))
    console = Console(runs, token, task_queue, check, resumer, temporal_ui, stop)
    await serve_until(stop, (build_hooks_app if hooks_only else build_app)(console), listener, grace=5)
