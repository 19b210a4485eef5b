"""Finds flows and MCP servers, and dials the servers, for the commands that need no Temporal."""

import logging
import shlex
import shutil
from pathlib import Path
from typing import Any, Self

from chainstay.clients.mcp.pool import Pool
from chainstay.connections import policy, resolve
from chainstay.connections.resolve import ResolvedConnection
from chainstay.engine.catalog import Catalog
from chainstay.errors import ChainstayError, suggest
from chainstay.flow.connection import Connection
from chainstay.nodes import NODES
from chainstay.secrets.vault import Secrets
from chainstay.settings import Settings
from chainstay.templates.render import literal
from chainstay.templates.sandbox import ENVIRONMENT


class Servers:
    """Inside `async with`, errors leave without credentials, and sessions are closed."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.secrets = Secrets(settings.private_folder("secrets"))
        self.catalog = Catalog(settings, NODES, self.secrets)
        self._pool = Pool(settings.private_folder(""), self.secrets.keep_login)

    async def __aenter__(self) -> Self:
        logging.basicConfig(handlers=[logging.NullHandler()])  # The SDK logs what we report anyway.
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        await self._pool.close()
        if isinstance(error, ChainstayError):
            error.message = self.secrets.redact(error.message)

    def find(self, written: str) -> tuple[str, Connection]:
        """A connection and its name, from a name, a URL or a command line."""
        shared = self.catalog.connections().connections
        if written in shared:
            return written, shared[written]
        if written.lower().startswith(("http://", "https://")):
            transport = "sse" if written.partition("?")[0].endswith("/sse") else None
            connection = self._typed({"url": literal(written), "transport": transport})
            # Named by its URL, so that the `login` command in a message works, unless that could show a key.
            plain = not set(written) & {"?", "@"} and self.secrets.redact(written) == written
            return written if plain else connection.inline_name, connection
        known = list(shared)
        here = Catalog(self.settings.model_copy(update={"flows": Path()}), NODES, self.secrets)
        for catalog in (self.catalog, here):
            flows = [(path, loaded.good) for path, loaded in catalog.scan().items() if loaded.good]
            known += [name for _, flow in flows for name in flow.connections if name not in known]
            if found := {path: flow.connections[written] for path, flow in flows if written in flow.connections}:
                return written, _the_one(written, found)
        try:
            program, *arguments = shlex.split(written)
        except ValueError:
            program = ""
        if not shutil.which(program):
            raise ChainstayError(
                "invalid_input",
                f"{program or written!r} is not a connection, a URL or a program. "
                f"{suggest(written, known, 'connections')} --connections and --flows say where to look.",
            )
        return Path(program).name, self._typed({"command": literal(program), "args": list(map(literal, arguments))})

    def resolved(self, name: str, connection: Connection, given: Any = None) -> ResolvedConnection:
        return resolve.resolve(name, connection, {ENVIRONMENT: self.secrets.variable, "input": given or {}})

    async def tools(self, resolved: ResolvedConnection) -> dict[str, policy.Tool]:
        return await (await self._pool.session(resolved.endpoint)).tools()

    def _typed(self, fields: dict[str, Any]) -> Connection:
        self.secrets.learn({"connections": {"typed": fields}})
        return Connection.model_validate(fields)


def find_flow(name: str, settings: Settings) -> Path:
    """The file of the flow with this name or stem: in the folder of flows, or else in the current one."""
    secrets = Secrets(settings.private_folder("secrets"))
    known: list[str] = []
    for folder in (settings.flows, Path()):
        catalog = Catalog(settings.model_copy(update={"flows": folder}), NODES, secrets)
        if catalog.has(name):
            return catalog.path_of(name)
        scanned = catalog.scan()
        if path := next((path for path in scanned if name in (path.stem, path.name)), None):
            return path
        known += [loaded.good.name for loaded in scanned.values() if loaded.good]
    message = f"There is no file {name!r}, and no flow of that name in {settings.flows} or in this folder."
    raise ChainstayError("invalid_input", f"{message} {suggest(Path(name).stem, known, 'flows')}")


def _the_one(name: str, found: dict[Path, Connection]) -> Connection:
    first, *others = found.values()
    if any(each != first for each in others):
        files = " and ".join(path.name for path in found)
        message = f"{files} define the connection {name!r} differently. Give its URL or its command line instead."
        raise ChainstayError("invalid_input", message)
    return first
