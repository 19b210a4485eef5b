"""Runs whose worker is not a deployed one: that of the command which began them, or of `serve` or `ui`."""

from pathlib import Path
from typing import NamedTuple

from chainstay.errors import ChainstayError
from chainstay.json_values import digest, dumps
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


def own_queue(settings: Settings, command: str, *more: str) -> str:
    """A queue for these files alone: a worker with other connections must not take the runs, but a restart must."""
    places = [str(getattr(settings, name).resolve()) for name in _PLACES]
    return f"{settings.task_queue}.{command}/{digest(dumps([*places, *more]))[:12]}"


def served_by(task_queue: str) -> str:
    """The command that takes a task queue's work, unless the queue is one run's own."""
    return next((command for command in ("ui", "serve") if f".{command}/" in task_queue), "worker")


def host_of(view: View) -> Host:
    found = view.run.options.host if view.run else {}
    if not found:
        root = view.task_queue.removeprefix(RUN_QUEUE)
        raise ChainstayError("invalid_input", f"{view.record.id} is a part of the run {root}. Name that one.")
    if not Path(found["cwd"]).is_dir():
        message = f"{view.record.id} began in {found['cwd']}, and can only go on there. Restore that folder."
        raise ChainstayError("invalid_input", message)
    return Host(view.task_queue, found["cwd"])


async def find_host(runs: Runs, view: View, *, load_env: bool = True) -> tuple[Runs, Host]:
    """A client that finds the files that the run found, and where its worker goes."""
    host, settings = host_of(view), runs.runtime.settings
    assert view.run
    places = {name: Path(view.run.options.host[name]) for name in _PLACES} | {"home": settings.private_folder("")}
    if load_env:
        load_env_file(places["connections"])
    plugin = ChainstayPlugin(settings.model_copy(update=places))
    return Runs(await connect(plugin, runs.client.service_client.config.target_host)), host
