"""Launches: the blobs that say what each generation of a run starts from."""

from chainstay.json_values import dumps
from chainstay.protocol.messages import Launch, Run, launch_key
from chainstay.storage.blobs import Blobs


async def save_launch(blobs: Blobs, launch: Launch) -> dict[str, str]:
    """Gives the reference to it that the workflow takes as its second argument."""
    key = launch_key(launch.run.journal, launch.run.generation)
    await blobs.put(key, dumps(launch))
    return {"launch": key}


async def launch_of(blobs: Blobs, run: Run) -> Launch:
    return await blobs.load(launch_key(run.journal, run.generation), Launch.model_validate_json)


async def find_launch(blobs: Blobs, journal: str, generation: int = 0) -> Launch | None:
    return await blobs.load_if_there(launch_key(journal, generation), Launch.model_validate_json)
