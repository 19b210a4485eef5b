"""The worker that a run begun by `chainstay run` has to itself."""

import asyncio
import logging
import os
from pathlib import Path

from temporalio import runtime as temporal_runtime

from chainstay.cli.common import say
from chainstay.flow.errors import ChainstayError
from chainstay.runs.control import Runs
from chainstay.runs.handle import View
from chainstay.settings import Settings
from chainstay.worker import RUN_QUEUE, ChainstayPlugin, connect

_PLACES = ("flows", "connections", "data")


def describe_host(settings: Settings) -> dict[str, str]:
    return {"cwd": str(Path.cwd())} | {name: str(getattr(settings, name).absolute()) for name in _PLACES}


def is_hosted(view: View) -> bool:
    return view.task_queue.startswith(RUN_QUEUE)


async def move_to_host(runs: Runs, view: View) -> Runs:
    """Goes to the folder that the run began in, and gives a client that finds the files that it found."""
    host = view.run.options.host if view.run else {}
    if not host:
        root = view.task_queue.removeprefix(RUN_QUEUE)
        raise ChainstayError("invalid_input", f"{view.record.id} is a part of the run {root}. Name that one.")
    settings = runs.runtime.settings
    places = {name: Path(host[name]) for name in _PLACES} | {"home": settings.private_folder("")}
    plugin = ChainstayPlugin(settings.model_copy(update=places))
    try:
        os.chdir(host["cwd"])
    except OSError as error:
        message = f"{view.record.id} began in {host['cwd']}, and can only go on there: {error.strerror}."
        raise ChainstayError("invalid_input", message) from None
    return Runs(await connect(plugin, runs.client.service_client.config.target_host))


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
