"""Which MCP tools may be called, and which need a person. The call pipeline adds the pause and the rate limit."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from chainstay.connections.resolve import ResolvedConnection
from chainstay.errors import ChainstayError
from chainstay.flow.connection import Connection, Guardrail
from chainstay.templates.render import Scope, condition
from chainstay.templates.sandbox import ENVIRONMENT

HOW_TO_STOP_ASKING = (
    " To stop asking, list it under the connection's `read_only` if it does not, or set `writes: allow`."
)
Tool = dict[str, Any]


@dataclass(frozen=True)
class Ask:
    """Why a call needs a person's approval."""

    message: str
    deadline: float | None = None
    notify: str | None = None
    strict: bool = False
    edit: dict[str, dict[str, Any]] | None = None


def matches(name: str, patterns: list[str]) -> bool:
    return bool(patterns) and any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def is_allowed(spec: Connection, name: str) -> bool:
    return not spec.tools or matches(name, spec.tools)


def annotations(tool: Tool) -> dict[str, Any]:
    found = tool.get("annotations")
    return found if isinstance(found, dict) else {}


def is_governed(tool: Tool) -> bool:
    """The server says that this write must be previewed, whatever else it or the connection says."""
    found = annotations(tool)
    mark = found.get("cesteral")
    return (mark.get("kind") if isinstance(mark, dict) else found.get("cesteral.kind")) == "write"


def is_read_only(spec: Connection, tool: Tool) -> bool:
    vouched = _hints(spec, tool, "readOnlyHint") or matches(tool["name"], spec.read_only)
    return vouched and not is_governed(tool)


def is_idempotent(spec: Connection, tool: Tool) -> bool:
    return _hints(spec, tool, "idempotentHint") or matches(tool["name"], spec.idempotent)


def _hints(spec: Connection, tool: Tool, hint: str) -> bool:
    return spec.trust_hints and annotations(tool).get(hint) is True


def check_allowed(connection: ResolvedConnection, name: str) -> None:
    if not is_allowed(connection.spec, name):
        raise ChainstayError(
            "blocked", f"The tool {name!r} is not in the `tools` of the connection {connection.name!r}."
        )


def check_governed(tool: Tool) -> None:
    if is_governed(tool):
        raise ChainstayError(
            "blocked",
            f"{tool['name']} is a governed write, which `mcp_call` never sends. Use an `agent` step, which shows a "
            "preview and asks for approval.",
        )


def review(
    connection: ResolvedConnection, tool: Tool, arguments: dict[str, Any], scope: Scope, *, write: bool
) -> Ask | None:
    """Guardrails, then the connection's `writes`. A denial anywhere outweighs a request anywhere."""
    spec, name = connection.spec, tool["name"]
    rules = [rule for rule in spec.guardrails if matches(name, [rule.tool]) and _applies(rule, tool, arguments, scope)]
    for rule in rules:
        if rule.action == "deny":
            raise ChainstayError(
                "denied", f"A guardrail of {connection.name!r} denies {name}: {rule.reason or 'no reason given'}"
            )
    if write and spec.writes == "deny":
        raise ChainstayError(
            "denied", f"{name} is not read-only, and the connection {connection.name!r} has `writes: deny`."
        )
    if is_governed(tool):
        message = (
            f"{name} on {connection.name} is a governed write: {tool.get('description') or 'it has no description'}"
        )
    elif rules:
        message = f"A guardrail of {connection.name} asks about {name}: {rules[0].reason or 'no reason given'}"
    elif write and spec.writes == "ask":
        message = f"{name} on {connection.name} may change something.{HOW_TO_STOP_ASKING}"
    else:
        return None
    return Ask(message, spec.approval_deadline, spec.notify, strict=is_governed(tool))


def _applies(rule: Guardrail, tool: Tool, arguments: dict[str, Any], scope: Scope) -> bool:
    try:
        seen = {"arguments": arguments, "annotations": annotations(tool), ENVIRONMENT: scope[ENVIRONMENT]}
        return condition(rule.when, seen)
    except ChainstayError as error:
        raise ChainstayError("denied", f"A guardrail cannot be evaluated, so it denies. {error.message}") from None
