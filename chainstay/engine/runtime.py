"""What the activities of one worker share."""

from asyncio import Lock
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache

from chainstay.clients.memory import Memory
from chainstay.connections.concurrency import Concurrency
from chainstay.connections.pause import Pauses
from chainstay.connections.rate_limit import RateLimits
from chainstay.connections.sessions import Sessions
from chainstay.engine.admission import Admission
from chainstay.engine.catalog import Catalog
from chainstay.engine.deadlines import Deadlines
from chainstay.engine.definitions import Definitions
from chainstay.engine.heartbeat import StallWatch
from chainstay.flow.step import Step
from chainstay.json_values import Row
from chainstay.nodes import NODES, by_type
from chainstay.protocol import names
from chainstay.protocol.messages import Run, Value
from chainstay.secrets.vault import Secrets
from chainstay.settings import Settings
from chainstay.storage.blobs import Blobs
from chainstay.storage.spending import SpendingLog
from chainstay.storage.values import Values
from chainstay.templates.sandbox import ENVIRONMENT


class Closable(Protocol):
    """Something that the worker keeps for as long as it runs."""

    async def close(self) -> None: ...


C = TypeVar("C", bound=Closable)


class Runtime:
    """One worker's settings, store, files and clients. Commands use one too, to start runs and look at them."""

    def __init__(self, settings: Settings, prepares: Mapping[type[Step], Callable[..., Awaitable[Any]]]) -> None:
        self.settings = settings
        self.prepares = prepares
        """The node types that the worker's owner has added or replaced, each with its `prepare`."""
        self.own_prepares: Mapping[str, Callable[..., Awaitable[Any]]] = {}
        """The `prepare` of each built-in node type. Only a worker has them, and not a command."""
        self.specs = NODES | by_type(*prepares)
        self.blobs = Blobs.of(settings)
        self.secrets = Secrets(settings.private_folder("secrets"))
        self.catalog = Catalog(settings, self.specs, self.secrets)
        self.definitions = Definitions(self.blobs, self.specs, self.catalog, self.secrets)
        self.pauses = Pauses()
        self.rate_limits = RateLimits()
        self.concurrency = Concurrency(settings)
        self.sessions = Sessions(settings, self.secrets, self.blobs)
        self.admission = Admission()
        self.memory = Memory(self.admission.note_queued)
        self.deadlines = Deadlines()
        self.stalls = StallWatch()
        self.unit_locks: WeakValueDictionary[str, Lock] = WeakValueDictionary()
        self.longest_retry_delay = 60.0
        """Temporal's retry of the activity waits out a single call's back-off up to this long, and a timer beyond."""
        self._clients: dict[Any, Any] = {}
        self._spending: LRUCache[str, SpendingLog] = LRUCache(1000)

    def client(self, kind: Callable[[], C]) -> C:
        """The worker's one client of this kind, made when first needed and closed with the worker."""
        if kind not in self._clients:
            self._clients[kind] = kind()
        return self._clients[kind]  # type: ignore[no-any-return]

    def spending(self, folder: str) -> SpendingLog:
        return self._spending.get(folder) or self._spending.setdefault(folder, SpendingLog(self.blobs, folder))

    def prepare_of(self, activity: str, step: Step) -> Callable[..., Awaitable[Any]]:
        """What that activity would hand to the engine, for a step that runs inside another's."""
        replaced = None if activity == names.REPEAT else self.prepares.get(type(step))
        return replaced or self.own_prepares[activity.removeprefix("chainstay.")]

    def values(self, run: Run) -> Values:
        return Values(self.blobs, run.journal)

    async def scope(self, run: Run, stored: dict[str, Value]) -> dict[str, Any]:
        """What templates see."""
        about = {"id": run.id, "started_at": run.started_at, "scheduled_at": run.scheduled_at}
        about |= {"callback_url": run.callback_url} if run.callback_url else {}
        secrets = (await self.definitions.of(run)).secrets
        scope: dict[str, Any] = {"steps": {}, "run": about, ENVIRONMENT: secrets.variable}
        await self.values(run).unpack_into(scope, stored)
        if (columns := scope.pop("columns", None)) is not None:  # A row that has been through the workflow.
            scope["row"] = Row(scope["row"])
            scope["row"].columns = columns
        return scope

    async def close(self) -> None:
        clients, self._clients = self._clients, {}
        async with AsyncExitStack() as stack:
            for each in (self.sessions, *clients.values()):
                stack.push_async_callback(each.close)


current_runtime: ContextVar[Runtime] = ContextVar("current_runtime")
"""Set for as long as a worker runs, and so in each of its activities."""
