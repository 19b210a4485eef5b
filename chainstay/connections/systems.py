"""Which system a step acts on. Its `once` keys belong to that, so that staging's never stand for production's."""

import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from chainstay.errors import ChainstayError
from chainstay.flow.connection import Connection, Connections
from chainstay.flow.model import Flow
from chainstay.flow.step import Step
from chainstay.json_values import as_text
from chainstay.nodes.agent import Agent
from chainstay.nodes.http import Http
from chainstay.nodes.mcp_message import McpMessage
from chainstay.nodes.sub_flow import SubFlow
from chainstay.secrets.finding import find_credentials, is_secret_name
from chainstay.templates.render import Scope, render
from chainstay.templates.sandbox import ENVIRONMENT

_HIDDEN = "***"
_ORIGIN = re.compile(r"(?:https?://)?[^/?#]*", re.IGNORECASE)
_EXPRESSION = re.compile(r"\{\{.*?\}\}", re.DOTALL)


@dataclass(frozen=True)
class System:
    """The servers that a step can reach, as one name."""

    name: str
    """Each server's `system`, or else its address."""
    address: str
    named: bool
    """Every server has a `system`."""


def system_of(
    step: Step, flow: Flow, flows: dict[str, Flow], declared: Callable[[Flow], Connections], scope: Scope
) -> System:
    """`scope` has no row, so the parts of an address that differ from row to row stay as they are written."""
    servers = set(_servers(step, flow, flows, declared, scope, {flow.name}))
    return System(
        name=" + ".join(sorted({name or address for name, address in servers})) or "none",
        address=" + ".join(sorted({address for _, address in servers})) or "none",
        named=bool(servers) and all(name for name, _ in servers),
    )


def _servers(
    step: Step,
    flow: Flow,
    flows: dict[str, Flow],
    declared: Callable[[Flow], Connections],
    scope: Scope,
    seen: set[str],
) -> Iterator[tuple[str, str]]:
    """The `system` and the address of each."""
    variable = scope[ENVIRONMENT]
    # A credential changes while the server stays the same, so none is part of an address.
    public = {**scope, ENVIRONMENT: lambda name, default: _HIDDEN if _is_secret(name) else variable(name, default)}
    for used in step.connections_used():
        names = _filled(used, scope) if isinstance(used, str) else used
        for each in names if isinstance(names, list) else [names]:
            spec = each if isinstance(each, Connection) else declared(flow).connections.get(as_text(each))
            yield (as_text(_filled(spec.system, scope)), _address(spec, public)) if spec else ("", as_text(each))
    if isinstance(step, Http):
        yield as_text(_filled(step.system, scope)), _origin(as_text(_filled(step.url, scope)))
    if isinstance(step, McpMessage) and isinstance(step.servers, list):
        yield from (("", _address(Connection.model_construct(url=each.url), public)) for each in step.servers)
    for tool in step.tools if isinstance(step, Agent) else ():
        yield from _servers(tool, flow, flows, declared, {**scope, "input": {}}, seen)
    for each in step.inner_steps():
        yield from _servers(each, flow, flows, declared, scope, seen)
    if isinstance(step, SubFlow) and step.flow and step.flow not in seen:
        inner = flows[step.flow]
        defaults = {name: schema["default"] for name, schema in (inner.inputs or {}).items() if "default" in schema}
        given = _filled(step.input, scope)
        inside = {ENVIRONMENT: variable, "input": defaults | (given if isinstance(given, dict) else {})}
        for each in inner.steps:
            yield from _servers(each, inner, flows, declared, inside, seen | {step.flow})


def _is_secret(variable: str) -> bool:
    return variable.startswith("secret:") or is_secret_name(variable)


def _origin(url: str) -> str:
    found = _ORIGIN.match(url)
    return re.sub(r"(?<=://).*@", "", found[0] if found else "").lower()


def _address(spec: Connection, scope: Scope) -> str:
    """A stdio server's variables are part of it, since they often say which database or file it serves."""
    address = _filled(spec.model_dump(include={"url", "command", "args", "env", "cwd"}, exclude_defaults=True), scope)
    words = [f"{name}={as_text(value)}" for name, value in sorted(address.get("env", {}).items())]
    words += map(as_text, [address.get("command"), *address.get("args", ())])
    text = as_text(address.get("url")).rstrip("/") or shlex.join(words) + f" in {address.get('cwd')}" * (
        "cwd" in address
    )
    for _, secret in find_credentials({"connection": address}):
        text = text.replace(secret, _HIDDEN)
    return text


def _filled(written: Any, scope: Scope) -> Any:
    if isinstance(written, dict):
        return {key: _filled(value, scope) for key, value in written.items()}
    if isinstance(written, list):
        return [_filled(value, scope) for value in written]
    try:
        return render(written, scope)
    except ChainstayError:
        pieces = [piece for piece in re.split(f"({_EXPRESSION.pattern})", written, flags=re.DOTALL) if piece]
        return written if len(pieces) == 1 else "".join(as_text(_filled(piece, scope)) for piece in pieces)
