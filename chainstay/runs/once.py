"""Looking at `once` keys, dropping them, and handing them to a renamed step or a moved server."""

from collections.abc import AsyncIterator, Iterable
from pathlib import Path

from chainstay.errors import ChainstayError, suggest
from chainstay.flow.model import Flow
from chainstay.flow.step import CallStep
from chainstay.json_values import dumps
from chainstay.storage import once_keys
from chainstay.storage.blobs import Blobs
from chainstay.storage.once_keys import KeyRecord, KeySet


def steps_with_keys(flow: Flow) -> list[str]:
    return [each.path_to(step.id) for _, each, step in flow.every_step() if isinstance(step, CallStep) and step.once]


async def key_sets(blobs: Blobs, flows: Iterable[Flow]) -> list[KeySet]:
    """Every set that has keys. Format 1 did not name its sets, so those are found through the flows at hand."""
    found = {each.folder: each for each in await once_keys.all_sets(blobs)}
    for flow in flows:
        for step in steps_with_keys(flow):
            found |= {each.folder: each for each in await once_keys.sets_of(blobs, flow.name, step)}
    sets = [each for each in found.values() if await once_keys.has_keys(blobs, each)]
    return sorted(sets, key=lambda each: (each.flow, each.step, each.system))


async def one_set(blobs: Blobs, flow: str, step: str, system: str | None) -> KeySet:
    sets = [each for each in await once_keys.sets_of(blobs, flow, step) if await once_keys.has_keys(blobs, each)]
    fitting = [each for each in sets if system in (None, each.system)]
    if len(fitting) == 1:
        return fitting[0]
    if not sets:
        known = suggest(
            f"{flow} {step}", (f"{each.flow} {each.step}" for each in await key_sets(blobs, ())), "steps with keys"
        )
        raise ChainstayError("invalid_input", f"The step {step} of {flow} has no `once` keys. {known}")
    systems = ", ".join(each.system for each in sets)
    raise ChainstayError("invalid_input", f"The step {step} of {flow} has keys for {systems}. Name one of those.")


async def records(blobs: Blobs, keys: KeySet) -> AsyncIterator[tuple[str, KeyRecord]]:
    for name in await blobs.names(keys.folder):
        if (record := await once_keys.read(blobs, f"{keys.folder}/{name}")) is not None:
            yield name, record


def state_of(record: KeyRecord) -> str:
    return "succeeded" if "output" in record else "unfinished" if "journal" in record else "in doubt"


async def forget(blobs: Blobs, keys: KeySet, texts: Iterable[str] | None) -> int:
    """Drops the keys in `texts`, or every key if that is None. If any of them is not a key, none is dropped."""
    if texts is None:
        doomed = [f"{keys.folder}/{name}" for name in await blobs.names(keys.folder)]
    else:
        named = {keys.key_blob(text): text for text in texts}
        if absent := [text for key, text in named.items() if not await blobs.exists(key)]:
            raise ChainstayError(
                "invalid_input", f"There is no key {', '.join(map(repr, absent))}, so nothing changed."
            )
        doomed = list(named)
    await blobs.delete(*doomed)
    return len(doomed)


async def move(blobs: Blobs, keys: KeySet, flow: str, step: str, system: str) -> int:
    """A key that is in both sets keeps its success. Cut short, it can be run again."""
    sets = await once_keys.sets_of(blobs, flow, step)
    target = next((each for each in sets if each.system == system), None)
    if target is None:
        target = once_keys.new_set(flow, step, system, keys.address if system == keys.system else system)
        target.named, target.file = keys.named and system == keys.system, keys.file
    if target.folder == keys.folder:
        raise ChainstayError("invalid_input", "The keys are there already, so nothing changed.")
    if system:
        await blobs.put(target.key, dumps(target))
    moved = []
    async for name, record in records(blobs, keys):
        there = await once_keys.read(blobs, f"{target.folder}/{name}")
        if there is None or ("output" in record and "output" not in there):
            await blobs.put(f"{target.folder}/{name}", dumps(record))
        moved.append(f"{keys.folder}/{name}")
    await blobs.delete(*moved, keys.key)
    return len(moved)


async def orphans(blobs: Blobs, flow: Flow, others: Iterable[str]) -> list[tuple[KeySet, str | None]]:
    """The sets that a rename has cut off from this flow, each with the step that it most likely belongs to now.

    `others` are the names of the flows beside it.
    """
    sets, steps = await key_sets(blobs, [flow]), steps_with_keys(flow)
    keyless = [step for step in steps if not any((each.flow, each.step) == (flow.name, step) for each in sets)]
    path = Path(flow.origin.path if flow.origin else "")
    found: list[tuple[KeySet, str | None]] = []
    for each in sets:
        renamed_flow = each.flow != flow.name and each.flow not in others and Path(each.file).parent == path.parent
        if each.flow == flow.name and each.step not in steps:
            found.append((each, next(iter(keyless), None)))
        elif renamed_flow and (each.step in keyless or Path(each.file) == path):
            found.append((each, each.step if each.step in keyless else next(iter(keyless), None)))
    return found
