"""What the activities of one worker share."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from chainstay.connections.pause import Controls
from chainstay.connections.sessions import Sessions
from chainstay.engine.catalog import Catalog
from chainstay.flow.model import Flow
from chainstay.flow.step import Step
from chainstay.formats.native import restore_flow
from chainstay.json_values import Row, loads
from chainstay.nodes import NODES, by_type
from chainstay.protocol.messages import Planned, Run, Value
from chainstay.secrets.vault import Secrets
from chainstay.settings import Settings
from chainstay.storage.blobs import Blobs
from chainstay.storage.values import Values
from chainstay.templates.sandbox import ENVIRONMENT

if TYPE_CHECKING:
    from chainstay.engine.call import Call, CallContext

Prepare = Callable[[Any, "CallContext"], Awaitable["Call"]]
_DEFINITIONS_KEPT = 200


@dataclass(frozen=True)
class NodeType:
    """A custom node type: its spec, and the function that turns a step into a call."""

    spec: type[Step]
    prepare: Prepare


@dataclass
class Recorded:
    """A flow as a run recorded it."""

    flow: Flow
    plan: list[Planned] | None = None
    quick: set[str] = field(default_factory=set)
    """The steps whose last call here was a quick read, and so may be tried as local activities."""
    heavy: dict[tuple[str, str | None], tuple[bool, list[str]]] = field(default_factory=dict)

    @cached_property
    def steps(self) -> dict[str, Step]:
        return {step.id: step for step in self.flow.steps}


class Closable(Protocol):
    async def close(self) -> None: ...


C = TypeVar("C", bound=Closable)


class Runtime:
    def __init__(self, settings: Settings, nodes: Sequence[NodeType] = ()) -> None:
        self.settings = settings
        self.specs = NODES | by_type(*(node.spec for node in nodes))
        self.blobs = Blobs.of(settings)
        self.secrets = Secrets(settings.private_folder("secrets"))
        self.catalog = Catalog(settings, self.specs, self.secrets)
        self.controls = Controls()
        self.sessions = Sessions(settings, self.secrets, self.blobs)
        self.unit_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._prepare: dict[type[Step], Prepare] = {node.spec: node.prepare for node in nodes}
        self._definitions: dict[str, dict[str, Recorded]] = {}
        self._clients: dict[Any, Any] = {}

    def client(self, kind: Callable[[], C]) -> C:
        """The worker's one client of this kind, made when first needed and closed with the worker."""
        if kind not in self._clients:
            self._clients[kind] = kind()
        return self._clients[kind]  # type: ignore[no-any-return]

    async def preparer(self, step: Step) -> Prepare:
        if type(step) not in self._prepare:  # Imported on first use, off the loop: the SDKs take a second.
            module = await asyncio.to_thread(import_module, f"chainstay.activities.{step.activity}")
            self._prepare[type(step)] = module.prepare
        return self._prepare[type(step)]

    async def recorded(self, run: Run) -> Recorded:
        return (await self.definition(run.definition))[run.flow]

    async def definition(self, key: str) -> dict[str, Recorded]:
        content_hash = key.rpartition("-")[2]
        flows = self._definitions.pop(content_hash, None)
        flows = flows or await asyncio.to_thread(self._restore, await self.blobs.get(key))
        self._definitions[content_hash] = flows
        if len(self._definitions) > _DEFINITIONS_KEPT:
            del self._definitions[next(iter(self._definitions))]
        return flows

    def values(self, run: Run) -> Values:
        return Values(self.blobs, run.journal)

    async def scope(self, run: Run, stored: dict[str, Value]) -> dict[str, Any]:
        """What templates see."""
        about = {"id": run.id, "started_at": run.started_at, "scheduled_at": run.scheduled_at}
        scope: dict[str, Any] = {"steps": {}, "run": about, ENVIRONMENT: self.secrets.variable}
        values = self.values(run)
        for name, value in stored.items():
            holder = scope["steps"] if name.startswith("steps.") else scope
            holder[name.removeprefix("steps.")] = await values.unpack(value)
        if "columns" in scope:  # A row that has been through the workflow.
            scope["row"] = Row(scope["row"])
            scope["row"].columns = scope.pop("columns")
        return scope

    async def close(self) -> None:
        clients, self._clients = self._clients, {}
        async with AsyncExitStack() as stack:
            for each in (self.sessions, *clients.values()):
                stack.push_async_callback(each.close)

    def _restore(self, content: bytes) -> dict[str, Recorded]:
        flows = {}
        for name, written in loads(content)["flows"].items():
            flows[name] = Recorded(restore_flow(written, self.specs))
            self.catalog.current(flows[name].flow)  # Puts the file's written credentials in this worker's vault.
            self.secrets.learn(written)
        return flows
