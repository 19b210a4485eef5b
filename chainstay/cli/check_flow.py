"""What `check` looks for beyond a file's own shape: sub-flows, scripts, queries, and the servers as they are now."""

import os
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from chainstay.cli.common import say
from chainstay.cli.output.wording import command
from chainstay.cli.servers import Servers
from chainstay.clients.javascript import JavaScript
from chainstay.clients.sql.client import DuckDB
from chainstay.connections import policy
from chainstay.connections.resolve import ResolvedConnection
from chainstay.errors import ChainstayError, suggest
from chainstay.flow.checks import Keys, Problem
from chainstay.flow.connection import Connection, Connections
from chainstay.flow.model import Flow
from chainstay.flow.step import Step
from chainstay.formats.loading import read_flow
from chainstay.json_schema.schema import Schema
from chainstay.nodes import NODES
from chainstay.nodes.agent import Agent
from chainstay.nodes.base.claude_step import ClaudeStep
from chainstay.nodes.mcp_call import McpCall
from chainstay.nodes.script import Script
from chainstay.nodes.sql import Sql
from chainstay.runs import once
from chainstay.storage.blobs import STORE_ERRORS, Blobs
from chainstay.templates.render import texts, uses_data
from chainstay.templates.sandbox import VARIABLE


def scripts_of(flow: Flow) -> Iterator[tuple[Keys, Script]]:
    for at, _, step in flow.every_step():
        if isinstance(step, Script):
            yield (*at, "javascript"), step
        for number, tool in enumerate(step.tools if isinstance(step, Agent) else ()):
            if isinstance(tool, Script):
                yield (*at, "tools", number, "javascript"), tool


async def find_problems(servers: Servers, path: Path, *, live: bool = False) -> list[str]:
    """A line for each problem in a flow, its sub-flows and the connections file."""
    checker = _Checker(servers, live=live)
    try:
        checker.attempt(servers.catalog.connections)
        if path.resolve() != servers.settings.connections.resolve():
            await checker.check(path.resolve())
    finally:
        await checker.engine.close()
        await checker.database.close()
    return sorted(map(servers.secrets.redact, checker.lines), key=_file_and_line)


def unset_variables(servers: Servers, path: Path) -> list[str]:
    """The `${NAME}`s without a value here, in a valid flow, its sub-flows and the connections that they use."""
    shared = servers.catalog.connections()
    written: list[Any] = [shared.model_dump()]
    if path.resolve() != servers.settings.connections.resolve():
        # The catalog's flows have their credentials moved to the vault, with any variable inside them.
        found = servers.catalog.with_sub_flows(servers.catalog.at(path)).values()
        paths = [Path(each.origin.path) for each in found if each.origin]
        written = [_written(read_flow(each, NODES, servers.settings.model).checked(), shared) for each in paths]
    outside = (re.sub(r"\{\{.*?\}\}|\{%.*?%\}", "", text, flags=re.DOTALL) for _, text in texts(written))
    required = {match[1] for text in outside for match in VARIABLE.finditer(text) if match[2] is None}
    return sorted(required - os.environ.keys())


async def orphaned_keys(servers: Servers, path: Path) -> list[str]:
    """A line for each set of `once` keys that a rename has cut off from a valid flow."""
    if path.resolve() == servers.settings.connections.resolve():
        return []
    flow, lines = servers.catalog.at(path), []
    try:
        orphans = await once.orphans(Blobs.of(servers.settings), flow, servers.catalog.flows())
    except STORE_ERRORS as error:
        return [f"The `once` keys were not checked. {error}"] if once.steps_with_keys(flow) else []
    for keys, heir in orphans:
        said = f"The `once` keys of the step {keys.step} of {keys.flow} belong to no step any more"
        which = ["--from", keys.system] * bool(keys.system)
        to = [
            *["--to-flow", flow.name] * (flow.name != keys.flow),
            *["--to-step", heir or "STEP"] * (heir != keys.step),
        ]
        risk = f", so {heir} would make those calls again" if heir else ""
        lines.append(f"{said}{risk}. After a rename: {command('once', 'move', keys.flow, keys.step, *which, *to)}")
    return lines


def _written(flow: Flow, shared: Connections) -> list[Any]:
    names = {used for step in flow.steps for used in step.connections_used() if isinstance(used, str)}
    accounts = {step.account for _, _, step in flow.every_step() if isinstance(step, ClaudeStep)}
    return [
        [each.output for each in flow.family()],
        flow.webhook and flow.webhook.model_dump(),
        [value for _, _, step in flow.every_step() for _, value, _ in step.templates()],
        [each.model_dump() for name, each in (shared.connections | flow.connections).items() if name in names],
        [each.model_dump() for name, each in (shared.accounts | flow.accounts).items() if name in accounts],
    ]


class _Checker:
    def __init__(self, servers: Servers, *, live: bool) -> None:
        self._servers = servers
        self._live = live
        self._seen: set[Path] = set()
        self._listings: dict[Any, dict[str, policy.Tool] | None] = {}
        self.engine = JavaScript()
        self.database = DuckDB()
        self.lines: dict[str, None] = {}

    def attempt(self, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except ChainstayError as error:
            self.lines |= dict.fromkeys(error.message.splitlines())
            return None

    async def check(self, path: Path) -> None:
        self._seen.add(path)
        catalog = self._servers.catalog
        self.attempt(catalog.at, path)
        file = self.attempt(read_flow, path, NODES, self._servers.settings.model)
        if not (file and file.flow):
            return
        problems = [*file.problems]
        for at, script in scripts_of(file.flow):
            if message := await self.engine.syntax_error(script.javascript):
                problems.append(Problem(at, message))
        for at, _, step in file.flow.every_step():
            if isinstance(step, Sql) and (message := await self.database.problem(step.query, step.tables, step.params)):
                problems.append(Problem((*at, "query"), message))
        for keys, _, step in file.flow.every_step() if self._live else ():
            async for at, message in self._against_servers(file.flow, step):
                problems.append(Problem((*keys, *at), f"step {step.id}: {message}"))
        self.attempt(replace(file, problems=problems).checked)
        for name in sorted({name for step in file.flow.steps for name in step.flows_used()}):
            with suppress(ChainstayError):  # `catalog.at` has said that it is missing.
                if (other := catalog.path_of(name)) not in self._seen:
                    await self.check(other)

    async def _against_servers(self, flow: Flow, step: Step) -> AsyncIterator[Problem]:
        declared = (self.attempt(self._servers.catalog.declared, flow) or flow).connections
        defaults = {name: schema["default"] for name, schema in (flow.inputs or {}).items() if "default" in schema}
        for used in () if step.inner_steps() else step.connections_used():
            spec = used if isinstance(used, Connection) else declared.get(used)
            try:
                name = used if isinstance(used, str) else used.inline_name
                resolved = self._servers.resolved(name, spec, defaults) if spec else None
                if resolved and resolved.endpoint not in self._listings:
                    self._listings[resolved.endpoint] = None  # A server that is down is reported once.
                    self._listings[resolved.endpoint] = await self._servers.tools(resolved)
            except ChainstayError as error:
                if error.code != "template":
                    yield Problem(("connection",), error.message)
                    continue
                resolved = None
            if resolved is None or (isinstance(step, McpCall) and not _is_literal(step.tool)):
                say(f"{flow.place(step.id)} is not checked: its server or tool is not known before the run.")
            elif isinstance(step, McpCall) and (tools := self._listings[resolved.endpoint]) is not None:
                for problem in _call_problems(step, resolved, tools):
                    yield problem


def _call_problems(step: McpCall, resolved: ResolvedConnection, tools: dict[str, policy.Tool]) -> Iterator[Problem]:
    if step.tool not in tools:
        known = suggest(step.tool, tools, "tools")
        yield Problem(("tool",), f"the connection {resolved.name!r} has no tool {step.tool!r}. {known}")
        return
    try:
        policy.check_allowed(resolved, step.tool)
        policy.check_governed(tools[step.tool])
    except ChainstayError as error:
        yield Problem(("tool",), error.message)
    if isinstance(step.arguments, dict):
        yield from _argument_problems(step, step.arguments, tools[step.tool].get("inputSchema") or {})


def _argument_problems(step: McpCall, arguments: dict[str, Any], schema: dict[str, Any]) -> Iterator[Problem]:
    takes = schema.get("properties") if isinstance(schema.get("properties"), dict) else None
    # A server that does not forbid an unknown argument ignores it, which is as much a mistake.
    closed = takes and not (schema.keys() & {"patternProperties", "allOf", "anyOf", "oneOf", "$ref"})
    closed = (closed or schema.get("additionalProperties") is False) and not schema.get("additionalProperties")
    required = Schema(schema).required
    kept = ("$schema", "$defs", "definitions", "type", "properties")
    each_alone = Schema({key: value for key, value in schema.items() if key in kept})
    for name in sorted(required - arguments.keys()):
        given = ", ".join(map(repr, arguments)) or "none"
        yield Problem(("arguments",), f"{step.tool} requires the argument {name!r}. The step gives {given}.")
    for name, value in arguments.items():
        if closed and name not in (takes or ()):
            known = suggest(name, takes or (), "arguments")
            yield Problem(("arguments", name), f"{step.tool} takes no argument {name!r}. {known}")
        elif takes and _is_literal(value) and not (value == "" and step.omit_empty and name not in required):
            try:
                each_alone.convert({name: value})
            except ChainstayError as error:
                yield Problem(("arguments", name), f"this does not fit {step.tool}. {error.message}")


def _is_literal(value: Any) -> bool:
    return not any(uses_data(text) or "${" in text for _, text in texts(value))


def _file_and_line(problem: str) -> tuple[str, int]:
    found = re.match(r"(.*?):(\d+): ", problem)
    return (found[1], int(found[2])) if found else ("", 0)
