"""The worker that a run begun by `chainstay run` has to itself."""

import asyncio
import logging
from pathlib import Path
from typing import NamedTuple

from temporalio import runtime as temporal_runtime

from chainstay.cli.common import say
from chainstay.errors import ChainstayError
from chainstay.runs.control import Runs
from chainstay.runs.handle import View
from chainstay.settings import Settings, load_env_file
from chainstay.worker import RUN_QUEUE, ChainstayPlugin, connect

_PLACES = ("flows", "connections", "data")


class Host(NamedTuple):
    task_queue: str
    folder: str = "."
    """The worker's working folder, in which stdio servers start."""


def describe_host(settings: Settings) -> dict[str, str]:
    return {"cwd": str(Path.cwd())} | {name: str(getattr(settings, name).absolute()) for name in _PLACES}


def is_hosted(view: View) -> bool:
    return view.task_queue.startswith(RUN_QUEUE)


async def find_host(runs: Runs, view: View) -> tuple[Runs, Host]:
    """A client that finds the files that the run found, and where its worker goes."""
    found = view.run.options.host if view.run else {}
    if not found:
        root = view.task_queue.removeprefix(RUN_QUEUE)
        raise ChainstayError("invalid_input", f"{view.record.id} is a part of the run {root}. Name that one.")
    if not Path(found["cwd"]).is_dir():
        message = f"{view.record.id} began in {found['cwd']}, and can only go on there. Restore that folder."
        raise ChainstayError("invalid_input", message)
    settings = runs.runtime.settings
    places = {name: Path(found[name]) for name in _PLACES} | {"home": settings.private_folder("")}
    load_env_file(places["connections"])
    plugin = ChainstayPlugin(settings.model_copy(update=places))
    client = await connect(plugin, runs.client.service_client.config.target_host)
    return Runs(client), Host(view.task_queue, found["cwd"])


def quieten() -> None:
    """Expected failures are in the run's record, so the libraries' logs would only repeat them. Call it first."""
    telemetry = temporal_runtime.TelemetryConfig(logging=None)
    temporal_runtime.Runtime.set_default(temporal_runtime.Runtime(telemetry=telemetry), error_if_already_set=False)
    logging.basicConfig(handlers=[_Warnings()])
    logging.captureWarnings(True)


class _Warnings(logging.Handler):
    """Shows our own warnings, and the faults that Temporal would retry unseen, once each."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        expected = error is None or isinstance(error, asyncio.CancelledError) or hasattr(error, "failure")
        if record.name.startswith("chainstay"):
            text = record.getMessage()
        elif record.name.startswith("temporalio") and not expected:
            text = f"The worker met a fault, and tries again: {type(error).__name__}: {error}"
        else:
            return
        if text not in self._said:
            self._said.add(text)
            say(text)
