"""What lies inside one call: its attempts, its rounds, its sub-flow, or its conversation with Claude."""

from dataclasses import dataclass, field
from typing import Any

from cachetools import TTLCache

from chainstay.clients.claude.messages import calls_of, text_of
from chainstay.engine.claude.conversation import Opening, read_exchanges, read_opening
from chainstay.engine.claude.conversation_store import InBlobs, InEntries
from chainstay.engine.inner_entries import InnerEntries
from chainstay.engine.runtime import Runtime
from chainstay.flow.step import CallStep
from chainstay.nodes.sub_flow import SubFlow
from chainstay.protocol.messages import Launch, Run
from chainstay.protocol.record import Usage
from chainstay.runs.steps import StepCalls, single_entry
from chainstay.storage.entries import Entry
from chainstay.storage.journal import generation_folder
from chainstay.storage.launches import find_launch
from chainstay.storage.live_output import LiveOutputReader

_streams: TTLCache[str, tuple[LiveOutputReader, dict[str, str]]] = TTLCache(32, ttl=600)
"""For each run that is being watched, its reader, and the text of each step's latest reply."""


@dataclass
class Attempt:
    """One try at a call."""

    number: int
    at: float | None
    seconds: float
    code: str = ""
    message: str = ""


@dataclass
class Turn:
    """One reply of Claude's."""

    number: int
    text: str
    usage: Usage
    calls: list[dict[str, Any]] = field(default_factory=list)
    """Each has `server`, `name` and `arguments`, and once Claude has been told, `result` and `is_error`."""


@dataclass
class Conversation:
    opening: Opening
    length: int
    turns: list[Turn]


def attempts_of(entry: Entry) -> list[Attempt]:
    """Of many failed attempts, only the last few are kept."""
    found = [
        Attempt(each["attempt"], each["at"], each["seconds"], each["code"], each["message"])
        for each in entry.get("setbacks", [])
    ]
    if (number := entry.get("attempts", 0)) > (found[-1].number if found else 0):
        error = entry.get("error", {})
        found.append(
            Attempt(number, entry.get("at"), entry.get("seconds", 0), error.get("code", ""), error.get("message", ""))
        )
    return found


async def sub_flow_of(runtime: Runtime, calls: StepCalls, entry: Entry) -> Launch | None:
    """What the call's sub-flow was started with. Its run has the sub-flow's id."""
    if not (isinstance(calls.step, SubFlow) and entry.get("job")) or entry.get("inline"):
        return None
    run, name = _job(calls, entry)
    for generation in reversed(range(run.generation + 1)):
        if launch := await find_launch(runtime.blobs, f"{run.shared or run.root}/flows/{name}", generation):
            return launch
    return None


async def rounds_of(runtime: Runtime, calls: StepCalls, entry: Entry, first: int, limit: int) -> list[Entry]:
    """The calls that a step with `repeat` has made, from round `first`, counted from 0."""
    if not (isinstance(calls.step, CallStep) and calls.step.repeat and entry.get("job")):
        return []
    run, found = _job(calls, entry)[0], []
    unit = "once" if "shared" in entry else f"{calls.unit}/{entry['key']}"
    for number in range(first, first + limit):
        if not (each := await single_entry(runtime, generation_folder(run, f"{unit}/{number}", run.generation))):
            break
        found.append(each)
    return found


async def conversation_of(
    runtime: Runtime, calls: StepCalls, entry: Entry, inner: InnerEntries | None, first: int | None, limit: int
) -> Conversation | None:
    """`limit` turns from turn `first`, counted from 0; by default the last. None if the worker ran no tools for it."""
    if not (calls.step.spends_tokens and entry.get("job")):
        return None
    blobs, (run, name) = runtime.blobs, _job(calls, entry)
    base = f"{run.journal}/conversations/{name}"
    store = InEntries(inner, runtime.values(run)) if inner else InBlobs(blobs)
    folder = await store.find(f"{base}/bound")
    if not folder:  # Each prompt that the call has had, through its retries, has a conversation.
        if inner:
            keys = [f"{base}/{unit.partition('/')[2]}" for unit in (*inner.earlier, *inner.own) if unit[0] == "#"]
        else:
            keys = [key for _, key in sorted([(written, key) async for key, _, written in blobs.walk(base)])]
        if not (openings := [key for key in keys if key.endswith("/opening")]):
            return None
        folder = openings[-1].removesuffix("/opening")
    opening, length = await read_opening(store, blobs, folder), await store.count(f"{folder}/turns")
    first = max(0, length - limit) if first is None else first
    exchanges = await read_exchanges(store, folder, first, min(first + limit + 1, length))
    offers = {name: (each.source, each.name) for name, each in opening.offers.items()}
    turns = []
    for at, exchange in enumerate(exchanges[:limit]):
        heard = [block for each in exchanges[at + 1 : at + 2] for block in each.said]
        asked = calls_of([*exchange.message["content"], *heard], offers)
        for call in () if heard else asked:
            del call["result"], call["is_error"]
        turns.append(Turn(first + at + 1, text_of(exchange.message["content"]), exchange.reply.usage, asked))
    return Conversation(opening, length, turns)


async def streamed_text(runtime: Runtime, run: Run, step: str) -> str:
    """As much of the step's latest reply as Claude has written."""
    reader, texts = _streams.pop(run.root, (LiveOutputReader(runtime.blobs, run.root), {}))
    for line in await reader.read():
        if line["kind"] != "log":
            texts[line["step"]] = "" if line["kind"] == "start" else texts.get(line["step"], "") + line["text"]
    _streams[run.root] = (reader, texts)
    return texts.get(step, "")


def _job(calls: StepCalls, entry: Entry) -> tuple[Run, str]:
    """The run as the job's own calls saw it, and the job's name in that journal."""
    if "shared" not in entry:
        return calls.run.model_copy(update={"generation": calls.generation}), entry["key"]
    journal, generation = entry["shared"]
    return calls.run.model_copy(update={"journal": journal, "shared": journal, "generation": generation}), "once"
