"""The worker that a run begun by `chainstay run` has to itself."""

from pathlib import Path
from typing import NamedTuple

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
