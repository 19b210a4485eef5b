"""The flows and connections that a worker serves, read again whenever their files change."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Generic, TypeVar

from chainstay.errors import ChainstayError, suggest
from chainstay.flow.checks import Problem
from chainstay.flow.connection import Connections
from chainstay.flow.model import Flow
from chainstay.formats.document import read_document
from chainstay.formats.loading import FlowFile, read_flow
from chainstay.formats.native import read_connections, restore_flow
from chainstay.nodes import Specs
from chainstay.nodes.base.claude_step import ClaudeStep
from chainstay.secrets.vault import Secrets
from chainstay.settings import Settings
from chainstay.templates.render import uses_data

log = logging.getLogger(__name__)
T = TypeVar("T")
_as_path = lru_cache(maxsize=4096)(Path)  # Parsing and hashing a path costs more than looking at its file.
SUFFIXES = (".yaml", ".yml", ".json")


@dataclass
class Loaded(Generic[T]):
    """What came of reading one file."""

    signature: tuple[int, ...] | None = None
    """Its time, size and inode when it was read."""
    good: T | None = None
    """The last version that could be read."""
    error: ChainstayError | None = None


class Catalog:
    """The folder of flows and the connections file. Its methods read files, so call them in a thread."""

    def __init__(self, settings: Settings, specs: Specs, secrets: Secrets) -> None:
        self._folder = settings.flows.resolve()
        self._connections_file = settings.connections.resolve()
        self._specs = specs
        self._model = settings.model
        self._secrets = secrets
        self._flows: dict[Path, Loaded[Flow]] = {}
        self._files: dict[Path, FlowFile] = {}
        self._connections: Loaded[Connections] = Loaded(good=Connections())
        self._found: dict[str, tuple[object, float, Path]] = {}
        self._lock = threading.RLock()

    def connections(self) -> Connections:
        """A file caught half-saved does not fail the calls under way: its last good version stays in force."""
        loaded = self._refresh(self._connections, self._connections_file, self._read_connections)
        if loaded.error and loaded.good in (None, Connections()):
            raise loaded.error
        return loaded.good or Connections()

    def current(self, flow: Flow) -> Flow:
        """The flow as its file has it now, or as recorded if the file is gone. Its connections are those in force."""
        return (flow.origin and self._load(_as_path(flow.origin.path)).good) or flow

    def declared(self, flow: Flow) -> Connections:
        """The connections and accounts in force for a flow: its own file's, then the connections file's.

        One that an edit removed from the flow still serves the runs that began with it, unless it has moved.
        """
        shared, own = self.connections(), self.current(flow)
        return Connections.model_construct(
            connections=flow.connections | shared.connections | own.connections,
            accounts=flow.accounts | shared.accounts | own.accounts,
        )

    def is_up_to_date(self, flow: Flow) -> bool:
        """Whether `connections` and `current` would read nothing. It is cheap enough for the event loop."""
        files = {self._connections_file: self._connections}
        if flow.origin:
            path = _as_path(flow.origin.path)
            files[path] = self._flows.get(path, Loaded())  # type: ignore[assignment]
        return all(_signature(path) == loaded.signature for path, loaded in files.items())

    def scan(self) -> dict[Path, Loaded[Flow]]:
        """Every flow file in the folder, broken ones included."""
        names = sorted(os.listdir(self._folder)) if self._folder.is_dir() else []  # noqa: PTH208  (runs at every start)
        paths = (self._folder / name for name in names if name.lower().endswith(SUFFIXES) and name[0] != ".")
        return {path: self._load(path) for path in paths if path != self._connections_file}

    def flows(self) -> dict[str, Flow]:
        return {loaded.good.name: loaded.good for loaded in self.scan().values() if loaded.good and not loaded.error}

    def named(self, name: str) -> Flow:
        return self.at(self.path_of(name))

    def has(self, name: str) -> bool:
        return any(self._name(path, loaded) == name for path, loaded in self.scan().items())

    def as_far_as_readable(self, name: str) -> Flow | None:
        """A flow without the fields that are broken, if its file can be made out at all."""
        with suppress(ChainstayError):
            path = self.path_of(name)
            return (file.flow if (file := self._files.get(path)) else None) or self._load(path).good
        return None

    def at(self, path: Path) -> Flow:
        """The flow in a file, once everything that it names is found to exist."""
        path = path.resolve()
        with self._lock:
            loaded = self._load(path)
            file = self._files.get(path)
        if file and file.flow:
            FlowFile(**{**vars(file), "problems": [*file.problems, *self._unknown_names(file.flow)]}).checked()
        if loaded.error or not loaded.good:
            raise loaded.error or ChainstayError("invalid_flow", f"{path}: there is no such file.")
        return loaded.good

    def with_sub_flows(self, flow: Flow) -> dict[str, Flow]:
        found = {flow.name: flow}
        waiting = [flow]
        while waiting:
            for name in {name for step in waiting.pop().steps for name in step.flows_used()} - found.keys():
                found[name] = self.named(name)
                waiting.append(found[name])
        return dict(sorted(found.items()))

    def path_of(self, name: str) -> Path:
        """A burst of starts shares one look through the folder, as long as the file that it found is unchanged."""
        signatures, until, path = self._found.get(name, (None, 0.0, self._folder))
        if time.monotonic() > until or signatures != (_signature(self._folder), _signature(path)):
            folder, path = _signature(self._folder), self._search(name)
            self._found[name] = ((folder, self._flows[path].signature), time.monotonic() + 1, path)
        return path

    def _search(self, name: str) -> Path:
        scanned = self.scan()
        names = {path: self._name(path, loaded) for path, loaded in scanned.items()}
        paths = [path for path in scanned if names[path] == name]
        if len(paths) > 1:
            files = " and ".join(path.name for path in paths)
            raise ChainstayError("invalid_flow", f"{files} both define the flow {name!r}. Rename one.")
        if not paths:
            known = suggest(name, names.values(), "flows")
            raise ChainstayError("invalid_flow", f"There is no flow {name!r} in {self._folder}. {known}")
        return paths[0]

    def _name(self, path: Path, loaded: Loaded[Flow]) -> str:
        flow = (file.flow if (file := self._files.get(path)) else None) or loaded.good
        return flow.name if flow else path.stem

    def _unknown_names(self, flow: Flow) -> Iterator[Problem]:
        if flow.name.startswith("chainstay."):
            yield Problem(("name",), f"the name {flow.name!r} is taken by one of Chainstay's workflows. Set `name`.")
        if flow.on_failure and flow.on_failure != flow.name:
            try:
                self.path_of(flow.on_failure)
            except ChainstayError as error:
                yield Problem(("on_failure",), error.message)
        for at, _, step in flow.every_step():
            if step.inner_steps():  # Each of those answers for itself.
                continue
            for name in step.connections_used():
                if isinstance(name, str) and name not in flow.connections and not uses_data(name) and "${" not in name:
                    known = list(self.declared(flow).connections)
                    if name not in known:
                        yield Problem((*at, "connection"), unknown_connection(name, known))
            account = step.account if isinstance(step, ClaudeStep) else None
            if account and "{" not in account:
                known = list(self.declared(flow).accounts)
                if account not in known:
                    message = f"there is no account {account!r}. {suggest(account, known, 'accounts')}"
                    yield Problem((*at, "account"), message)
            for name in set(step.flows_used()) - {flow.name}:
                try:
                    self.path_of(name)
                except ChainstayError as error:
                    yield Problem((*at, "flow"), error.message)

    def _load(self, path: Path) -> Loaded[Flow]:
        return self._refresh(self._flows.setdefault(path, Loaded()), path, self._read_flow)

    def _refresh(self, loaded: Loaded[T], path: Path, read: Callable[[Path], T]) -> Loaded[T]:
        if (signature := _signature(path)) == loaded.signature:
            return loaded
        with self._lock:
            if signature is None:
                loaded.signature, loaded.good, loaded.error = None, None, None
                self._files.pop(path, None)
            elif signature != loaded.signature:
                try:
                    loaded.good, loaded.error = read(path), None
                except ChainstayError as error:
                    loaded.error = error
                    if loaded.good not in (None, Connections()):
                        log.warning("An edited file cannot be read:\n%s", error.message)
                loaded.signature = signature
            return loaded

    def _read_flow(self, path: Path) -> Flow:
        self._files.pop(path, None)
        file = self._files[path] = read_flow(path, self._specs, self._model)
        written = file.checked().as_written()
        self._secrets.learn(written)
        return restore_flow(self._secrets.lift(written, str(path)), self._specs)

    def _read_connections(self, path: Path) -> Connections:
        file = read_connections(read_document(path))
        self._secrets.learn(file.model_dump())
        return file


def _signature(path: Path) -> tuple[int, ...] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_mtime_ns, stat.st_size, stat.st_ino


def unknown_connection(name: str, known: list[str]) -> str:
    remedy = suggest(name, known, "connections")
    return f"There is no connection {name!r}. {remedy} Declare it in the flow or in the connections file."
